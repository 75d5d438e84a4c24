"""Tell from its source that a Python model has yet to be written, as one that `import-triton` left to port.

Calling it would not do: a model without `batch` is not warmed up, and one that refuses sample inputs may
well take real ones.
"""

import ast


def unwritten(source: str | bytes, name: str, filename: str = "code") -> str | None:
    """The cause and the fix, if the function or class of this name only raises NotImplementedError."""
    entry = _definition(ast.parse(source, filename).body, name)
    if isinstance(entry, ast.ClassDef):
        entry = _definition(entry.body, "__call__") or _definition(entry.body, "forward")
    if not isinstance(entry, ast.FunctionDef | ast.AsyncFunctionDef) or entry.decorator_list:
        return None
    match entry.body[1:] if ast.get_docstring(entry) else entry.body:
        case [ast.Raise(exc=ast.Call(func=ast.Name("NotImplementedError"), args=[ast.Constant(str(fix))]))]:
            pass
        case [ast.Raise(exc=ast.Name("NotImplementedError") | ast.Call(ast.Name("NotImplementedError")))]:
            fix = "write its body"
        case _:
            return None
    return f"{name!r} only raises NotImplementedError, so every request would fail; {fix}"


def _definition(body: list[ast.stmt], name: str) -> ast.stmt | None:
    """The last statement that mentions the name, since a later one may replace or patch the first."""
    for statement in reversed(body):
        for node in ast.walk(statement):
            if name in (getattr(node, field, None) for field in ("name", "asname", "id")):
                return statement if node is statement else ast.Pass()
    return None
