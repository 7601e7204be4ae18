"""The image's locked dependencies. `make deploy-files` renews them."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deploy.generate import FOLDER
from tests.support.manifests import LOCK, locked_versions

# A version, its hashes, and what needs it.
ENTRY = r"([\w.-]+)==[\w.!]+(?: \\\n    --hash=sha256:[0-9a-f]{64})+\n((?:    #.*\n)+)"


def test_the_lock_has_only_exact_versions_with_hashes_and_no_address():
    text = LOCK.read_text()
    assert re.fullmatch(rf"(?:#.*\n)*(?:{ENTRY})+", text)
    assert "/" not in text


def test_the_lock_agrees_with_pyproject():
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    extras = re.findall(r"--extra (\w+)", (FOLDER.parent / "Makefile").read_text())
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    needed = map(Requirement, project["dependencies"] + optional)
    wanted = {canonicalize_name(each.name): each.specifier for each in needed}
    direct = {name for name, users in re.findall(ENTRY, LOCK.read_text()) if "pyproject.toml" in users}
    assert direct == wanted.keys(), "Run `make deploy-files`."
    versions = locked_versions()
    assert [name for name in wanted if versions[name] not in wanted[name]] == [], "Run `make deploy-files`."


def test_the_lock_is_for_the_python_of_the_image():
    (version,) = re.findall(r"^FROM python:([\d.]+)", (FOLDER / "Dockerfile").read_text(), re.M)
    assert f"--python-version {version} " in (FOLDER.parent / "Makefile").read_text()
