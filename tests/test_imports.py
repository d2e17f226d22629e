import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "outbox_relay"
# A part imports only from the layers below its own. Single modules lie below them all.
LAYERS = [
    {"pytest_plugin"},
    {"django"},
    {"cli"},
    {"demo"},
    {"web", "testing"},
    {"admin", "relay"},
    {"destinations", "producer", "receiver"},
    {"handlers"},
    {"drivers", "telemetry", "subscriptions"},
    {"runtime"},
    {"db"},
    {"settings"},
    {"values"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *rest = (prefix + alias.name).split(".")
                if package == PACKAGE.name:
                    yield from rest[:1]


def depth(part):
    return next((n for n, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def test_imports_point_one_way():
    imports = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            imports.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    upward = [
        (part, other)
        for part, others in imports.items()
        for other in others
        if depth(other) < len(LAYERS) and depth(other) <= depth(part)
    ]
    assert set().union(*LAYERS) <= imports.keys()
    assert upward == []
    TopologicalSorter(imports).prepare()  # raises on a cycle among the single modules
