"""Runs `safegrad check` on code that is taken to be right, and exits 1 on a finding that is not a known fault.

`check` starts only at scripts and at functions that call `backward`. Most lines of a library are parsed and never
entered, so the files that call `backward` are counted too: they are the measure of what has been tried.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ROOT / "build" / "corpus"
HEALTHY = ROOT / "bench" / "field" / "healthy"
VERSIONS = {
    "transformers": "5.27.1",
    "diffusers": "0.43.0",
    "timm": "1.0.32",
    "torchvision": "0.29.1",
    "lightning": "2.6.6",
}
# Real faults. This `backward` returns one gradient for two inputs, in a Function that its library never uses.
KNOWN = {("snntorch/surrogate.py", "SG841")}


def install(target: Path, *requirements: str, options: tuple[str, ...] = ()) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(target)]
    subprocess.run([*command, *options, *requirements], check=True)


def package(name: str) -> Path:
    """The folder of one package, which is installed if it is missing."""
    if not any(CORPUS.glob(f"{name}-{VERSIONS[name]}*.dist-info")):
        install(CORPUS, f"{name}=={VERSIONS[name]}", options=("--no-deps", "--no-compile"))
    return CORPUS / name


def lines_in(folder: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))


def training_libraries() -> Path:
    """The other libraries that the healthy programs name in their headers, in one folder."""
    folder = CORPUS / "training"
    headers = "".join(path.read_text().partition("[tool.field]")[0] for path in sorted(HEALTHY.glob("*.py")))
    pinned = dict(re.findall(r'"([\w.-]+)==([^"]+)"', headers))
    if not folder.exists():
        wanted = [f"{name}=={version}" for name, version in pinned.items() if name not in VERSIONS]
        install(folder, *wanted, options=("--no-deps", "--no-compile"))
    return folder


def is_clean(title: str, folder: Path) -> bool:
    """Checks a folder, and prints its row."""
    command = [sys.executable, "-m", "safegrad", "check", str(folder), "--output-format", "json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    findings = json.loads(result.stdout or "[]")
    training = sum(b".backward(" in path.read_bytes() for path in folder.rglob("*.py"))
    print(f"{title:24}{lines_in(folder):>12,}{training:>22}{len(findings):>10}", flush=True)
    for found in findings:
        print(f"  {found['filename']}:{(found['location'] or {}).get('row')} {found['code']} {found['message']}")
    named = {(found["filename"], found["code"]) for found in findings}
    known = {(str(folder / path), code) for path, code in KNOWN}
    return result.returncode == bool(findings) and named <= known


def main() -> int:
    print(f"{'code':24}{'lines':>12}{'files with a backward':>22}{'findings':>10}")
    folders = {f"{name} {version}": package(name) for name, version in VERSIONS.items()}
    folders |= {"healthy programs": HEALTHY, "their libraries": training_libraries()}
    clean = [is_clean(title, folder) for title, folder in folders.items()]
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
