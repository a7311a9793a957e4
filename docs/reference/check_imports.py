"""Refuses any import in the built-in tasks and callbacks that the reference does not offer users.

They may import other libraries, the files of their own folder, and the names in the `__all__` of
`callback_trainer` and `callback_trainer.lm`. It also refuses any use of a trainer's parts outside
`training/`.
"""

import ast
import importlib.util
import sys
from pathlib import Path

PACKAGE = "callback_trainer"
FOLDERS = ("tasks", "callbacks")
PUBLIC_MODULES = (PACKAGE, f"{PACKAGE}.lm")


def exported_names(root, module):
    tree = ast.parse(root.joinpath(*module.split("."), "__init__.py").read_bytes())
    assigned = {ast.unparse(n.targets[0]): n.value for n in tree.body if isinstance(n, ast.Assign)}
    return ast.literal_eval(assigned["__all__"])


def imports_in(file, package):
    """The line and the full dotted name of all that a file imports or reaches in the package."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            texts = (arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant))
            yield from ((node.lineno, str(text).replace(":", ".")) for text in texts)


def faults(root):
    public = {f"{m}.{name}" for m in PUBLIC_MODULES for name in exported_names(root, m)}
    for folder in FOLDERS:
        for file in sorted((root / PACKAGE / folder).rglob("*.py")):
            path = file.relative_to(root)
            for line, name in imports_in(file, ".".join(path.parent.parts)):
                is_ours = name.partition(".")[0] == PACKAGE
                if is_ours and name not in public and not name.startswith(f"{PACKAGE}.{folder}."):
                    yield f"{path.as_posix()}:{line}: {name} is not a public name."


def uses_of_parts(root):
    for file in sorted((root / PACKAGE).rglob("*.py")):
        path = file.relative_to(root)
        for node in () if path.parts[1] == "training" else ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_loop_"):
                yield f"{path.as_posix()}:{node.lineno}: {node.attr} is for training/ alone."


if __name__ == "__main__":
    if found := list(uses_of_parts(Path(__file__).parents[2])):
        sys.exit("\n".join([*found, "Go through training/access.py."]))
    if found := list(faults(Path(__file__).parents[2])):
        remedy = f"Import each name from {' or '.join(PUBLIC_MODULES)}, and publish it there."
        sys.exit("\n".join([*found, remedy]))
