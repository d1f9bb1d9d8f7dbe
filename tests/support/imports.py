import sys

from tests.support.files import ROOT

# Thousands, which need not be looked at again after every command.
_libraries = set()


def forget_modules_under(*folders):
    """The next run imports users' modules afresh, as a new process would."""
    # The checkout is no user's folder: it holds Rollflow and, in .venv, pytest itself.
    prefixes = tuple(str(folder) for folder in folders if not ROOT.is_relative_to(folder))
    for name in set(sys.modules) - _libraries:
        file = str(vars(module).get("__file__") if (module := sys.modules.get(name)) else "")
        if file.startswith(prefixes):
            del sys.modules[name]
        elif file.startswith(sys.prefix):
            _libraries.add(name)
