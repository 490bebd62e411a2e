"""docs/reference/api.md has every public name, member and parameter, and nothing that is not there.

The page has a `###` section for each function and class. A section gives the signature in a code
block, describes parameters in tables headed "Parameter", and members in tables headed "Member".
"""

import ast
import inspect
import pkgutil
import re
from dataclasses import is_dataclass

import pytest

import lit_linreg
import lit_linreg.callbacks
import lit_linreg.sklearn
from tests.support import ROOT, saved

PAGE = (ROOT / "docs/reference/api.md").read_text("utf-8")
OPTIONS = (ROOT / "docs/reference/options.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL))
RELEASED = [name.split(":") for name in saved(ROOT / "tests", "released_interface.json")]

# Public functions return these, though no `__all__` has them.
RETURNED = ["lit_linreg.api.compare.Comparison", "lit_linreg.errors.Note"]
# `__getattr__` supplies these after a fit, so the class does not show them.
COMPUTED = {"LinearRegression": {"weight", "bias"}}
# These members have no underscore, because other modules of the package use them. They are not for
# users. Each is listed under the class that defines it.
INTERNAL = {
    # `training/` and `serving/` keep the state of a fit in these, and read rows by them.
    "LinearRegression": """build evaluation fitted_hooks fitted_schema forget_fills
        input_schema options record run schema trained_on uncertainty""",
    # The other callbacks follow the fit through this.
    "AnalyticSolution": "run",
    # This is how the model and the commands ask any of our DataModules for rows.
    "RowData": """absorbs all_rows day_first given has_column has_instruments has_time identity load
        load_for load_given load_given_for missing notes prepare queries scored source""",
    # `predict` and `residuals` read a table through these.
    "Table": "keep whole_stream",
    # The figures and the tests of hypotheses are computed from these.
    "Results": "estimates schema traces",
    # The command prints this when the table goes to a file.
    "Comparison": "caveats",
    # The ranks of a fit record here that they have told each other of the error.
    "InputError": "is_on_all_ranks was_shared",
    # scikit-learn adds these to every estimator's class.
    "LitRegressor": "set_fit_request set_score_request",
}


def public_paths():
    """Return the dotted path of each public function and class, by its name."""
    paths = [f"lit_linreg.{name}" for name in lit_linreg.__all__]
    paths += [f"lit_linreg.callbacks.{name}" for name in lit_linreg.callbacks.__all__]
    paths += [
        f"lit_linreg.sklearn.{name}"
        for name, value in vars(lit_linreg.sklearn).items()
        if getattr(value, "__module__", None) == "lit_linreg.sklearn" and name[0] != "_"
    ]
    paths += [f"{module}.{name}" for module, name in RELEASED if "." not in name]
    # Of two paths to one name, the earlier is kept.
    return {path.rpartition(".")[2]: path for path in reversed([*paths, *RETURNED])}


PATHS = public_paths()
PUBLIC = {name: pkgutil.resolve_name(path) for name, path in PATHS.items()}
CLASSES = sorted(name for name, value in PUBLIC.items() if inspect.isclass(value))
# Users receive records and exceptions, and do not construct them.
CALLED = sorted(
    name
    for name, value in PUBLIC.items()
    if not is_dataclass(value)
    and PATHS[name] not in RETURNED
    and not (name in CLASSES and issubclass(value, Exception))
)


def first_cells(section, heading):
    """Return the code spans in the first column of a section's tables that have this heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", section, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return re.findall(r"`(.+?)`", " ".join(cells))


def spelled(function):
    """Return a function's parameters as the page writes them, with no `self` and no annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def is_ours(cls):
    return cls.__module__.startswith("lit_linreg")


def defined_in(cls):
    """Return the names that a class's own body defines, or assigns to `self`."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    # An attribute that keeps an argument of the constructor is described as that parameter.
    assigned -= set(inspect.signature(cls.__init__).parameters)
    names = {*vars(cls), *inspect.get_annotations(cls), *assigned}
    return {name for name in names if not name.startswith("_")}


def public_members(name):
    """Return the members that a class's section must describe.

    They leave out overrides of another library's methods, unless those were released, and whatever
    belongs in the section of a public base class.
    """
    cls = PUBLIC[name]
    members = set()
    for base in filter(is_ours, cls.__mro__):
        members |= defined_in(base)
    for base in cls.__mro__:
        if not is_ours(base):
            members -= set(dir(base))
        elif base is not cls and base in PUBLIC.values():
            members -= public_members(base.__name__)
        members -= set(INTERNAL.get(base.__name__, "").split())
    released = {each.partition(".")[2] for _, each in RELEASED if each.startswith(f"{name}.")}
    return members | released | COMPUTED.get(name, set())


def test_the_sections_are_the_public_names():
    assert set(SECTIONS) == set(PUBLIC)
    assert [path for name, path in PATHS.items() if path not in SECTIONS[name]] == []


@pytest.mark.parametrize("name", CALLED)
def test_a_section_has_the_real_signature(name):
    (block,) = re.findall(r"```text\n(.*?)```", SECTIONS[name], re.DOTALL)
    shown = " ".join(block.split()).replace("( ", "(").replace(" )", ")")
    assert shown == PATHS[name] + spelled(PUBLIC[name])


@pytest.mark.parametrize("name", CALLED)
def test_each_parameter_is_described_here_or_as_a_flag(name):
    parameters = set(inspect.signature(PUBLIC[name]).parameters)
    described = set(first_cells(SECTIONS[name], "Parameter"))
    assert described <= parameters
    groups = re.findall(r"\[`(--\w+)` options\]\(options\.md", SECTIONS[name])
    flags = {flag for group in groups for flag in re.findall(rf"`{group}\.(\w+)`", OPTIONS)}
    assert parameters - described - flags == set()


@pytest.mark.parametrize("name", CLASSES)
def test_a_section_has_the_public_members_with_their_parameters(name):
    cls = PUBLIC[name]
    shown = {cell.partition("(")[0]: cell for cell in first_cells(SECTIONS[name], "Member")}
    members = public_members(name)
    assert members - set(shown) == set()
    assert set(shown) - members == set()
    for member, cell in shown.items():
        value = getattr(cls, member, None)
        assert cell == member + (spelled(value) if inspect.isroutine(value) else "")


def test_each_internal_name_exists():
    bases = {base.__name__: base for name in CLASSES for base in PUBLIC[name].__mro__}
    for name, members in INTERNAL.items():
        assert set(members.split()) <= defined_in(bases[name]), name
