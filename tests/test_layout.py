"""The package's folders are the ones that are shipped and documented."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {".".join(each.parent.relative_to(ROOT).parts) for each in (ROOT / "sb3_sca").rglob("__init__.py")}


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == PACKAGES | {"sb3_sca.zoo_configs"}


def test_the_architecture_page_names_every_folder_and_no_other():
    named = set(re.findall(r"`([\w/]+)/`", (ROOT / "docs/architecture.md").read_text())) - {"tests", "benchmarks"}
    assert named == {name.removeprefix("sb3_sca.").replace(".", "/") for name in PACKAGES - {"sb3_sca"}}
