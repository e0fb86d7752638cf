"""What an earlier `doctor --json` printed."""

import json
import math
import re

from pydantic import ValidationError

from tritonize.doctor.readers.opening import Opened
from tritonize.records.diagnosis import Diagnosis

SCHEMA = 1

# Progress lines come first after `2>&1`, and any key may, once another tool has saved it.
_OPENING = re.compile(rf'^\{{\s*"(?:schema|{"|".join(Diagnosis.model_fields)})"\s*:', re.MULTILINE)


def is_stored(opened: Opened) -> bool:
    return _OPENING.search(opened.head_text) is not None


def read_stored(opened: Opened) -> Diagnosis:
    opening = _OPENING.search(opened.text)
    decoder = json.JSONDecoder(parse_float=_finite, parse_int=_whole, parse_constant=_finite)
    try:
        fields, _ = decoder.raw_decode(opened.text, opening.start() if opening else 0)
    except (ValueError, RecursionError):
        raise opened.refusal("this output of tritonize is cut short or damaged.") from None
    schema = fields.get("schema")
    if type(schema) in (int, float) and schema > SCHEMA:
        raise opened.refusal(
            f"it has schema {schema}, and this tritonize reads schema {SCHEMA}. Upgrade tritonize."
        )
    if schema != SCHEMA or "findings" not in fields:
        raise opened.refusal(
            f'this is no output of `doctor --json`: it lacks "schema": {SCHEMA} or "findings".'
        )
    try:
        found = Diagnosis.model_validate({**fields, "changes": None, "output": None})
    except ValidationError as error:
        first = error.errors()[0]
        raise opened.refusal(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    # Code goes into a problem file only if this run made it.
    findings = [finding.model_copy(update={"problem": None}) for finding in found.findings]
    return found.model_copy(update={"findings": findings})


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _whole(text: str) -> int:
    _finite(text)
    return int(text)
