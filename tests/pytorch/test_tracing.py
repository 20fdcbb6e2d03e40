"""Every op and layer compiled, exported and traced."""

import io
import sys

import pytest
import torch
from cases import CASES, assert_close, both_ways
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import lvae_fast as lv
from lvae_fast.ops import library, native, router
from lvae_fast.ops.mlp import suits_kernels


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def kernels_at_every_size(monkeypatch):
    monkeypatch.setattr(router, "CALL_COST", 0)


def our_ops(graph):
    return [node.target for node in graph.nodes if str(node.target).startswith("lvae_fast")]


def watched(function, **options):
    """The compiled function, and a list that gets our ops in each forward and backward graph."""

    def keep(module, _):
        graphs.append(our_ops(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    graphs, backend = [], aot_autograd(fw_compiler=keep)
    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


@pytest.mark.parametrize("name", CASES)
def test_one_graph_on_the_kernels_for_every_batch_size(name, kernels_at_every_size):
    case = CASES[name]()
    compiled, graphs = watched(case, dynamic=True)
    for rows in (11, 29, 200):
        inputs = case.inputs(rows)
        assert_close(both_ways(case, inputs, compiled), both_ways(case.twin(), inputs))
    assert [len(ops) for ops in graphs] == [1, 1], (
        "a forward and a backward graph, each with our op"
    )


@pytest.mark.parametrize(
    "name", ["gaussian", "bernoulli", "categorical_loss", "ClassifierHeads", "MLP"]
)
def test_small_calls_are_left_to_the_compiler(name):
    case = CASES[name]()
    (compiled, graphs), inputs = watched(case), case.inputs()
    assert_close(both_ways(case, inputs, compiled), both_ways(case, inputs))
    assert graphs == [[], []]


def test_what_keeps_a_compiled_call_on_the_kernels(monkeypatch):
    def kernels(function, x):
        torch.compiler.reset()
        compiled, graphs = watched(function)
        with torch.no_grad():
            compiled(x)
        return len(graphs[0])

    def bernoulli(x):
        return lv.reconstruction_loss(x, x, "bernoulli")

    small, network = torch.rand(8, 4), lv.MLP.from_widths([4, 3])
    assert kernels(bernoulli, torch.rand(128, 784)) == 1
    assert kernels(lambda x: lv.reparameterize_kl(x, x, seed=3), small) == 1
    assert kernels(lambda x: lv.reparameterize_kl(x, x, eps=x), small) == 0
    with torch.autocast("cpu"):
        assert kernels(network, small) == 1
    monkeypatch.setattr(native, "is_gpu", lambda tensor: True)
    assert (
        router._compiler_is_faster(sys.modules["lvae_fast.ops.soft_floor"]._OP, None, small)
        is False
    )


def test_a_dynamic_batch_has_one_graph_on_both_sides_of_a_threshold():
    def losses(x):
        return [lv.reconstruction_loss(x, x, name) for name in ("squared_error", "bernoulli")]

    compiled, graphs = watched(losses)
    for rows in (3, 5000):
        x = torch.rand(rows, 16)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=10_000)
        assert_close(compiled(x), losses(x))
    assert [len(ops) for ops in graphs] == [1], "the squared error alone is left to the compiler"


def test_a_models_small_ops_compile_as_kernels(kernels_at_every_size):
    model, x, y = lv.GuidedVAE(3, 2, 1, 4), torch.randn(6, 3), torch.rand(6, 1).round()
    model.set_statistics(x, y)
    compiled, graphs = watched(model)
    ours, eager = (
        torch.autograd.grad(run(x, y, seed=1).loss, list(model.parameters()))
        for run in (compiled, model)
    )
    assert_close(ours, eager)
    names = {op.name().removeprefix("lvae_fast::") for op in graphs[0]}
    assert names >= {"standardize", "soft_floor", "confine", "class_sums"}


def test_inductor(home, kernels_at_every_size):
    def everything(batches):
        return [y for case, inputs in zip(cases, batches, strict=True) for y in case(*inputs)]

    cases = torch.nn.ModuleList(make() for make in CASES.values()).to(home)
    compiled = torch.compile(everything, fullgraph=True)
    for rows in (11, 70):
        batches = [case.inputs(rows) for case in cases]
        flat = [x for inputs in batches for x in inputs]
        for x in flat:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        runs = [
            both_ways(cases, flat, lambda *_, f=f, b=batches: f(b)) for f in (compiled, everything)
        ]
        assert_close(*runs)


def test_compiled_calls_draw_their_own_noise(home):
    twice = torch.compile(
        lambda x: [lv.reparameterize_kl(x, x)[0] for _ in range(2)], fullgraph=True
    )
    x = torch.zeros(4, 3, device=home)
    torch.manual_seed(1)
    first, second = twice(x), twice(x)
    torch.manual_seed(1)
    assert torch.equal(twice(x)[0], first[0])
    assert not torch.equal(*first) and not torch.equal(first[0], second[0])


def test_func_transforms_inside_compile():
    def gradient(x):
        return torch.func.grad(lambda x: lv.reparameterize_kl(x, x, eps=x.detach())[1])(x)

    x = torch.randn(3, 2)
    assert_close(torch.compile(gradient, backend="aot_eager", fullgraph=True)(x), gradient(x))


def test_a_bad_label_makes_a_compiled_loss_nan():
    guided, cvae, x = lv.GuidedVAE(3, 2, 1, 4), lv.CVAE(3, 2, 2, 4), torch.randn(2, 3)
    for model, y in ((guided, torch.tensor([[0], [7]])), (cvae, torch.tensor([0, 10**9]))):
        assert torch.compile(model, backend="aot_eager", fullgraph=True)(x, y).loss.isnan()


def test_the_question_to_the_gpu_does_not_break_the_graph(monkeypatch):
    monkeypatch.setattr(native, "is_gpu", lambda tensor: True)
    monkeypatch.setattr(sys.modules["lvae_fast.ops.mlp"], "_cached_most_rows", lambda *_: 6)
    ask = torch.compile(
        lambda z, w: z + suits_kernels(z, [w]), backend="eager", fullgraph=True, dynamic=True
    )
    answers = [ask(torch.zeros(rows, 3), torch.zeros(2, 4, 3)).mean() for rows in (5, 6, 7)]
    assert answers == [1, 1, 0] and not suits_kernels(torch.zeros(0, 3), [torch.zeros(2, 4, 3)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_export(name, strict):
    case, batch = CASES[name](), torch.export.Dim("batch", min=2)
    inputs = tuple(case.inputs())
    program = torch.export.export(
        case, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),), strict=strict
    )
    assert len(our_ops(program.graph)) == 1
    torch.export.save(program, file := io.BytesIO())
    loaded, inputs = torch.export.load(file).module(), case.inputs(77)
    ours, expected = both_ways(loaded, inputs), both_ways(case.twin(), inputs)
    assert_close((ours[0], ours[1][0]), (expected[0], expected[1][0]))


def test_a_graph_exported_without_gradients_still_has_them():
    case = CASES["Guidance"]()
    inputs = case.inputs()
    with torch.no_grad():
        module = torch.export.export(case, tuple(inputs)).module()
    assert_close(both_ways(module, inputs), both_ways(case, inputs))


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in library.REGISTERED:
                calls.append((func, args))
            return func(*args, **kwargs or {})

    calls, case = [], CASES[name]()
    with Calls():
        both_ways(case, case.inputs(64))  # whole panels: the padding of `saved` is never written
    for (func, args), is_forward in zip(calls, (True, False), strict=True):
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, f=is_forward: t.detach().clone().requires_grad_(f and t.requires_grad),
            args,
        )
        assert set(torch.library.opcheck(func, args).values()) == {"SUCCESS"}


def test_fake_tensors(case):
    inputs = case.inputs()
    expected = both_ways(case, inputs)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        found = both_ways(case, [mode.from_tensor(x) for x in inputs])
    for ours, real in zip(found, expected, strict=True):
        assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in real]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no jit.trace")
def test_jit_trace_records_the_reference():
    network = lv.MLP.from_widths([3, 4, 2])
    x = torch.randn(9, 3)
    assert_close(torch.jit.trace(network, torch.randn(5, 3))(x), network(x))


@pytest.mark.parametrize("is_rocm", [False, True])
def test_a_trace_for_rocm_holds_the_reference(is_rocm, monkeypatch):
    monkeypatch.setattr(native, "IS_ROCM", is_rocm)
    with FakeTensorMode():
        output = torch.empty(4, 3, device="cuda")
        traced = make_fx(lambda x: lv.reconstruction_loss(x, x, "squared_error"))(output)
    assert ("lvae_fast" in traced.code) != is_rocm
