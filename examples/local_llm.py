"""Serve a small instruction model on loopback with llama.cpp, to try `optimize --llm` for free.

    python examples/local_llm.py                    # prints the variables to set; Ctrl-C stops it
    python examples/local_llm.py --gguf MODEL.gguf  # a model that may write a real kernel
    python examples/local_llm.py -- tritonize optimize examples/softmax.py --llm openai:local

It needs `llama-server` on PATH. The default model (270 MB) shows that the plumbing works, and is
far too small to write Triton. Converting it, once, needs `pip install gguf transformers`.
"""

import argparse
import contextlib
import http.client
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tritonize.cache import cache_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
START_SECONDS = 600


def small_model() -> Path:
    path = cache_folder("models") / f"{MODEL.partition('/')[2]}.gguf"
    if not path.exists():
        print(f"Downloading and converting {MODEL}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            try:
                convert(Path(folder, path.name))
            except ImportError as error:
                sys.exit(f"{error}. Run `pip install gguf transformers`, or give --gguf FILE.")
            except OSError as error:
                sys.exit(f"{MODEL} could not be fetched: {error}")
            Path(folder, path.name).replace(path)
    return path


def convert(path: Path) -> None:
    """For this model only. llama.cpp's convert_hf_to_gguf.py knows the others."""
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    head = config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head; transformers pairs its two halves.
            weight = weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def free_port(wanted: int) -> int:
    """Or we might take another program's answer for our server's."""
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError):
        sys.exit(f"Port {wanted} cannot be used. Give another --port, or 0 for any.")


def is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextlib.contextmanager
def serving(command: list[str], port: int) -> Iterator[subprocess.Popen[bytes]]:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    end = log.read()[-1500:].decode(errors="replace")
                    sys.exit(f"llama-server did not start:\n{end}")
                time.sleep(0.2)
            yield server
        finally:
            server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gguf", type=Path, help=f"the model's file (default: {MODEL})")
    parser.add_argument("--port", type=int, default=8080, help="0 takes any that is free")
    parser.add_argument("--context", type=int, default=8192, help="in tokens")
    parser.add_argument("--threads", type=int, default=-1)
    parser.add_argument("command", nargs="*", help="run this with the variables set, then stop")
    options = parser.parse_args()
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on PATH. conda-forge and Homebrew call it llama.cpp.")
    if options.command and not shutil.which(options.command[0]):
        sys.exit(f"{options.command[0]} is not on PATH.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    model, port = options.gguf or small_model(), free_port(options.port)
    flags = {
        "--model": model,
        "--host": HOST,
        "--port": port,
        "--ctx-size": options.context,
        "--threads": options.threads,
        "--parallel": 1,  # samples wait their turn, and each has the whole context
    }
    variables = {
        "OPENAI_BASE_URL": f"http://{HOST}:{port}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": f"http://{HOST}:{port}",
        "ANTHROPIC_API_KEY": "none",
    }
    if not options.gguf:  # It tends to repeat itself until it is stopped.
        variables["TRITONIZE_REPLY_TOKENS"] = os.environ.get("TRITONIZE_REPLY_TOKENS", "300")
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    variables["no_proxy"] = f"{bypassed},{HOST}" if bypassed else HOST
    arguments = [str(word) for pair in flags.items() for word in pair]
    with serving(["llama-server", *arguments], port) as server:
        if options.command:
            return subprocess.call(options.command, env=os.environ | variables)
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}", flush=True)
        print(f"Serving {model.stem}. Use --llm openai:local or anthropic:local.", file=sys.stderr)
        return server.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
