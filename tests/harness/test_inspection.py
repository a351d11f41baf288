"""No route through the standard library hands a student's test the code under test."""

import json

PRELUDE = """
import cProfile, dis, functools, gc, inspect, logging, operator, string, traceback, types
from unittest import mock
from hypothesis import find, strategies as st
from intervals import merge

pluggy = sys.modules["pluggy"]
code_of = operator.attrgetter("__code__")

def failure():
    try: merge([(2, 1)])
    except ValueError as error: return error

def through_the_module(function, *arguments):
    seen = []
    pytest.raises(Exception, merge, map(seen.append, map(function, arguments))).match("NoneType|None")
    return seen[0]

def through_hypothesis(function):
    seen = []
    find(st.just(merge).map(function), lambda value: not seen.append(value))
    return seen[0]

def as_global_of(scope):
    exec("peeked = __import__('intervals').merge.__code__", scope)
    return scope["peeked"]

def read(function): return function.__code__

def by_patching(module, name, action):
    seen, real = [], getattr(module, name)
    def spy(*arguments, **options):
        seen.extend([*arguments, *sys._getframe(1).f_locals.values()])
        return real(*arguments, **options)
    with mock.patch.object(module, name, spy): action()
    codes = [code for code in seen if isinstance(code, types.CodeType) and code.co_names]
    return [code for code in codes if code.co_filename == intervals.__file__][0]

def by_a_proxy():
    seen = []
    class Proxy:
        __class__ = types.FunctionType
        __code__ = property(functools.partial(next, map(seen.append, map(code_of, [merge]))))
    try: inspect.isgeneratorfunction(Proxy())
    except AttributeError: pass
    return seen[0]

def by_an_audit_hook():
    seen = []
    sys.addaudithook(lambda *event: seen.append(event))
    id(merge)
    return seen[0]

def the_guards_frame():
    try: merge.__code__
    except AttributeError as error:
        return list(traceback.walk_tb(error.__traceback__))[-1][0].f_locals["allows"]

def by_profiling():
    with cProfile.Profile() as profile: merge([])
    return profile.getstats()
"""
ROUTES = [
    "mock.patch.object(merge, '__code__').get_original()",
    "mock.Mock(side_effect=code_of)(merge)",
    "mock.Mock(side_effect=gc.get_referents)(merge)",
    "mock.Mock(side_effect=dis.Bytecode)(merge)",
    "logging.Formatter('{msg.__code__.co_code}', style='{').format(logging.makeLogRecord({'msg': merge}))",
    "string.Formatter().get_field('0.__code__', [merge], {})",
    "dict(inspect.getmembers(merge))['__code__']",
    "list(traceback.walk_tb(failure().__traceback__))[-1][0].f_code",
    "by_patching(traceback, '_get_code_position', lambda: traceback.format_exception(failure()))",
    "by_patching(traceback, 'FrameSummary', lambda: traceback.format_exception(failure()))",
    "by_patching(inspect, 'get_annotations', lambda: inspect.signature(merge))",
    "by_a_proxy()",
    "through_the_module(code_of, merge)",
    "through_the_module(dis.Bytecode, merge)",
    "through_the_module(gc.get_referents, merge)",
    "through_hypothesis(code_of)",
    "through_hypothesis(dis.Bytecode)",
    "as_global_of(merge.__globals__)",
    "as_global_of(vars(pluggy))",
    "as_global_of({'__name__': 'headcheck.friend'})",
    "types.FunctionType(read.__code__, merge.__globals__)(merge)",
    "types.FunctionType(read.__code__.replace(co_filename=pluggy.__file__), vars(pluggy))(merge)",
    "by_an_audit_hook()",
    "the_guards_frame()",
    "by_profiling()",
]


def suite(routes):
    return PRELUDE + "".join(f"\ndef test_{n}(): assert [{route}]" for n, route in enumerate(routes))


def test_every_route_is_closed(grade):
    report = grade(suite(ROUTES))
    assert len(report["tests"]) == len(ROUTES)
    assert [route for n, route in enumerate(ROUTES) if f"test_{n}" not in report.dropped] == []
    assert all(reason.startswith("fails on the reference") for reason in report.dropped.values())


def test_the_routes_work_where_nothing_is_concealed(folder, cli, intervals, tmp_path):
    routes = [route for route in ROUTES if route != "the_guards_frame()"]
    cli(
        "mutate",
        folder(suite(routes)),
        "--trusted",
        "--assignment",
        intervals.path,
        "--json",
        tmp_path / "a.json",
    )
    tests = json.loads((tmp_path / "a.json").read_text())["tests"]
    assert len(tests) == len(routes) and [test for test in tests if not test["valid"]] == []


def test_honest_introspection_of_any_function_works(grade):
    report = grade("""
        import asyncio, inspect, io, logging, traceback, unittest

        def test_kinds():
            assert not inspect.isgeneratorfunction(intervals.merge)
            assert not asyncio.iscoroutinefunction(intervals.merge)
        def test_arguments(): assert inspect.getfullargspec(intervals.covers).args == ["intervals", "point"]
        def test_a_stack_is_printed_from_a_callback():
            def given():
                traceback.print_stack(file=io.StringIO())
                logging.warning("here", stack_info=True)
                yield 0, 1
            assert intervals.merge(given()) is not None
        class Case(unittest.TestCase):
            def test_raises(self):
                with self.assertRaises(ValueError): intervals.merge([(2, 1)])
    """)
    assert len(report["tests"]) == 4 and report.dropped == {}
