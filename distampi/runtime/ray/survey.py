"""Reports what a machine has installed.

`distampi submit` runs this file on the cluster before the real job. distampi may be missing
there, so it imports only the standard library.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import platform
from pathlib import Path

MARK = "distampi-survey "


def source_digest() -> str:
    """Tells one copy of distampi's source from another. Empty if there is none."""
    spec = importlib.util.find_spec("distampi")
    if not spec or not spec.origin:
        return ""
    files = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


if __name__ == "__main__":
    # Of two copies of a package, the one that is found first is the one that is imported.
    found = reversed([package.metadata for package in importlib.metadata.distributions()])
    report = {
        "python": platform.python_version(),
        "packages": {package["Name"]: package["Version"] for package in found},
        "source": source_digest(),
    }
    print(MARK + json.dumps(report))
