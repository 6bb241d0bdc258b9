"""Writes the Python code for `wire.proto` into `fedexec/rpc`, or into the folder given.

The code needs a protobuf at least as new as its generator's. So run this with the oldest grpcio-tools that
`pyproject.toml` allows.
"""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).parent
target = Path(sys.argv[1]) if sys.argv[1:] else PROTOS.parent / "fedexec" / "rpc"

with tempfile.TemporaryDirectory() as folder:
    if protoc.main(["", f"-I{PROTOS}", f"--python_out={folder}", f"--pyi_out={folder}", "fedexec/v1/wire.proto"]):
        sys.exit(1)
    for made in Path(folder, "fedexec", "v1").iterdir():
        (target / f"_{made.name}").write_text(made.read_text())
