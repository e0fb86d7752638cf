"""The interface of a file that multiplies two lists of any length."""

from collections.abc import Callable

from tritonize.compiler.emit.library import replaceable, source_lines, with_stand_ins
from tritonize.compiler.emit.text import indented
from tritonize.compiler.library.mapping import Mapping
from tritonize.compiler.plan import Plan


class MappedInterface:
    """As `Interface`."""

    work = True

    def __init__(self, plan: Plan, mapping: Mapping, link: Callable[[str], str], stem: str) -> None:
        self.plan, self.mapping, self.link = plan, mapping, link
        self.records: dict[str, tuple[str, ...]] = {}
        self.fresh = plan.graph.names.fresh
        self.run, self.traced = self.fresh(f"run_{stem}"), self.fresh(f"traced_{stem}")

    def outer(self, header: str) -> list[str]:
        mapping, link, (a, b) = self.mapping, self.link, self.mapping.lists
        options, products = ", axis=1" * mapping.transposed, self.fresh("products")
        body = [
            f"{link('check_factors')}({a!r}, {a}, {b!r}, {b}, {mapping.dtype}{options})",
            f"if not {a}:",
            f"    return {mapping.container()}",
            f"{link('check_autocast')}({a}[0].device, {self.plan.graph.autocast})",
            *source_lines(mapping.call),
        ]
        if mapping.transposed:
            item = self.fresh("matrix")
            body.append(f"{b} = [{item}.T for {item} in {b}]")
        body += [
            f"if {link('is_plain')}(*{a}, *{b}):",
            f"    {products} = {link('grouped_lists')}({a}, {b})",
            "else:",
            f"    {products} = {self.traced}(*{a}, *{b})",
            f"return {'[*{}]' if mapping.container is list else '(*{},)'}".format(products),
        ]
        return [header, *indented(body)]

    def inner(self) -> str:
        return "\n".join(
            [
                f"def {self.run}(*matrices, {', '.join(replaceable(self.plan, self.link))}):",
                "    half = len(matrices) // 2",
                f"    return {self.link('grouped_lists')}(matrices[:half], matrices[half:])",
            ]
        )

    def operator(self, digest: str) -> str:
        run = with_stand_ins(self.run, self.plan, self.link)
        return f'{self.traced} = {self.link("traceable_list")}({run}, "{self.run}_{digest}")'

    def domain(self) -> list[str]:
        (a, b), dtype = self.mapping.lists, str(self.mapping.dtype).removeprefix("torch.")
        return [
            f"{a}, {b}: lists of one length, any, of {dtype} matrices with any strides.",
            f"{a}[k].shape[1] must be {b}[k].shape[{int(self.mapping.transposed)}].",
            f"Autocast must be {self.plan.graph.autocast or 'off'}.",
        ]
