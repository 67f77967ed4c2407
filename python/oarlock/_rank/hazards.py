"""Which statements may change what a later import does. `predict` asks, and stops at the first."""

import ast
import builtins
import re
import sys
import warnings

from oarlock._rank.libraries import SHAREABLE
from oarlock._rank.reach import Reach

BUILTINS = frozenset(vars(builtins))
LOGGER_CHANGES = ("addHandler", "setLevel", "removeHandler")


def _names(text: str) -> re.Pattern[str]:
    """Matches these dotted names, and all that is inside them."""
    return re.compile(rf"({'|'.join(text.split())})(\.|$)")


# The parts of the standard library that reach the environment, the import system or the process.
_STANDARD_HAZARDS = _names(
    r"""
    builtins.(exec|eval|__import__|setattr|delattr|getattr) concurrent ctypes gc importlib locale logging
    multiprocessing os.(environb?|putenv|unsetenv|chdir|fork|sched_setaffinity|dup2|exec\w+|umask) pkgutil
    random.(seed|setstate) resource runpy signal.signal sys threading warnings
    contextlib.redirect_std\w+
    """
)
_UNTRACEABLE = _names("builtins.(exec|eval) ctypes importlib.reload locale runpy sys.modules")
_HARMLESS = _names(
    r"""
    importlib.(metadata|util.find_spec) logging.getLogger os.environ.(get|copy|keys|items|values)
    sys.(argv|exit|excepthook|dont_write_bytecode|platform|version\w*|setrecursionlimit|std\w+.(write|flush))
    sys.modules.(get|keys) threading.(R?Lock|local|Event) warnings.warn oarlock [\w.]+.(get_logger|getLogger) matplotlib.use
    torch.(device|__version__) transformers.utils.(check_min_version|versions|is_\w+) numpy.(array|dtype)
    """
)
# Calls that leave no trace outside the process, so that doing them twice is not seen.
_INVISIBLE = _names(
    r"""
    argparse builtins.(?!print|open|input|breakpoint)\w+ collections dataclasses datetime enum functools
    itertools json.loads logging.getLogger math os.(path|getenv|getcwd|environ) pathlib.Path re time.time
    typing warnings
    """
)
_INVISIBLE_METHODS = re.compile(
    r"add_argument|parse_\w*args|resolve|absolute|[lr]?(split|strip)|join|format|get|lower"
)
# What makes a computed value differ from one attempt to the next.
VARYING = re.compile(rb"RESTART_COUNT|\.attempt\b|getpid|uuid|mkdtemp|TemporaryDir|strftime|\.now\(|time\(\)")
_COMPILER_VARIABLES = ("TORCH", "PYTORCH_", "TRITON", "INDUCTOR", "DYNAMO", "AOT", "CXX")
_NOT_THE_COMPILERS = ("TORCH_NCCL", "TORCH_DISTRIBUTED", "TORCH_HOME", "PYTORCH_CUDA_ALLOC", "PYTORCH_ALLOC")


def parse(source: bytes) -> ast.Module:
    # The ranks will give these warnings themselves.
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def is_variable(name: str, value: str) -> bool:
    return bool(name) and "=" not in name and "\0" not in name + value


def is_hazard(name: str) -> bool:
    """Anything in another library is one, as `load_dotenv()` and `torch.set_default_dtype` show."""
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not _HARMLESS.match(name) and (not is_standard or bool(_STANDARD_HAZARDS.match(name)))


def is_hazardous_call(name: str, call: ast.Call) -> bool:
    match name, call.args:
        case "warnings.filterwarnings" | "warnings.simplefilter", [ast.Constant("ignore"), *_]:
            return False
        case "warnings.catch_warnings", _:
            return False
        case "builtins.getattr", [_, ast.Constant(attribute), *_]:
            return attribute in ("environ", "putenv")
    return is_hazard(name)


def reach_of(name: str, assigned: bool) -> Reach:
    """Of calling or assigning a hazard. A rank itself checks what the rest of the standard library changes."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return Reach.EVERYTHING if _UNTRACEABLE.match(name) else Reach.NOTHING
    if assigned and not name.startswith("torch.backends."):
        return Reach.EVERYTHING
    return Reach.KNOWN_PACKAGES if package in SHAREABLE else Reach.OTHER_LIBRARIES


def is_action(name: str | None, call: ast.Call) -> bool:
    """Whether the call may be seen from outside, as printing and writing are."""
    if name is not None:
        return not _INVISIBLE.match(name)
    return not (isinstance(call.func, ast.Attribute) and _INVISIBLE_METHODS.fullmatch(call.func.attr))


def outcome(test: ast.expr, module: str) -> bool | None:
    """The value of a condition, if it is one of the two that are known before the program runs."""
    match test:
        case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"):
            return False
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return module == "__main__"
    return None


def may_configure_compiler(tree: ast.Module, understood: set[ast.AST]) -> bool:
    """Whether any code here, whenever it runs, may set a variable that `torch._dynamo` reads on import."""
    for node in ast.walk(tree):
        match node:
            case _ if node in understood:
                continue
            case ast.Assign([ast.Subscript(ast.Attribute(_, "environ") | ast.Name("environ"), key), *_]):
                pass
            case ast.Call(
                ast.Attribute(ast.Attribute(_, "environ") | ast.Name("environ"), "setdefault"), [key, *_]
            ):
                pass
            case ast.Call(ast.Attribute(ast.Attribute(_, "environ") | ast.Name("environ"), "update")):
                return True
            case ast.Name("load_dotenv") | ast.Attribute(_, "load_dotenv" | "putenv"):
                return True
            case _:
                continue
        name = str(key.value) if isinstance(key, ast.Constant) else "TORCH"
        if name.startswith(_COMPILER_VARIABLES) and not name.startswith(_NOT_THE_COMPILERS):
            return True
    return False
