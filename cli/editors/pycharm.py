"""`safegrad init pycharm`: adds safegrad's run configurations to .run/."""

from pathlib import Path
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

from ...source.errors import InputError
from ...source.text import shown

# PyCharm quotes a macro's value before it splits the parameters, so quotes here would undo that.
# Its console links a `file.py:line` anywhere in a line, so the full report is kept.
CONFIGURATIONS = {
    "safegrad-check.run.xml": ("safegrad: check the project", "check ."),
    "safegrad-preview.run.xml": ("safegrad: preview the fix for this file", "fix --diff $FilePath$"),
    "safegrad-fix.run.xml": ("safegrad: fix and verify this file", "fix $FilePath$"),
}

# A module is named after the folder of each clone.
# With none given, PyCharm takes the project's first.
TEMPLATE = """\
<component name="ProjectRunConfigurationManager">
  <configuration default="false" name="{name}" type="PythonConfigurationType" factoryName="Python">
    <option name="INTERPRETER_OPTIONS" value="" />
    <option name="PARENT_ENVS" value="true" />
    <envs>
      <env name="PYTHONUNBUFFERED" value="1" />
    </envs>
    <option name="SDK_HOME" value="" />
    <option name="WORKING_DIRECTORY" value="$PROJECT_DIR$" />
    <option name="IS_MODULE_SDK" value="true" />
    <option name="ADD_CONTENT_ROOTS" value="true" />
    <option name="ADD_SOURCE_ROOTS" value="true" />
    <option name="SCRIPT_NAME" value="safegrad" />
    <option name="PARAMETERS" value="{parameters}" />
    <option name="MODULE_MODE" value="true" />
    <method v="2" />
  </configuration>
</component>
"""


def init(folder: Path) -> list[Path]:
    """Writes each configuration whose file and name are both unused, and returns those files."""
    if not folder.is_dir():
        raise InputError(f"{shown(folder)}: no such folder")
    stored = folder / ".run"
    missing = _missing_configurations(stored)
    for path, text in missing.items():
        try:
            stored.mkdir(exist_ok=True)
            path.write_bytes(text.encode())
        except OSError as error:
            raise InputError(f"{shown(path)}: cannot be written: {error.strerror}") from None
    return list(missing)


def _missing_configurations(stored: Path) -> dict[Path, str]:
    used_names: set[str | None] = set()
    for path in sorted(stored.glob("*.run.xml")):
        used_names.update(_names(path))

    missing = {}
    for file, (name, parameters) in CONFIGURATIONS.items():
        if name not in used_names and not (stored / file).exists():
            missing[stored / file] = TEMPLATE.format(name=name, parameters=parameters)
    return missing


def _names(path: Path) -> list[str | None]:
    try:
        configurations = ElementTree.parse(path).iter("configuration")
        return [configuration.get("name") for configuration in configurations]
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror}") from None
    except ElementTree.ParseError as error:
        line, _ = error.position
        reason = ErrorString(error.code)
    except (LookupError, ValueError) as error:
        # The first line declares an encoding that the parser lacks.
        line = 1
        reason = str(error)
    raise InputError(f"{shown(path)}:{line}: not valid XML: {reason}; nothing was written")
