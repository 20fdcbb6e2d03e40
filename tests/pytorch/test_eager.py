"""Every op and layer under PyTorch's eager features, against the reference."""

import contextlib
import copy
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import LAYOUTS, laid_out
from cases import CASES, assert_close, both_ways, leaves, scalar
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lvae_fast as lv
from lvae_fast.ops import internals, native


def test_the_kernels_run(case, monkeypatch):
    calls, call = [], native.call
    monkeypatch.setattr(native, "call", lambda *a: calls.append(a[1]) or call(*a))
    inputs = case.inputs()
    assert_close(both_ways(case, inputs), both_ways(case.twin(), inputs))
    assert len(calls) == 2


@pytest.mark.parametrize("rows", [0, 1])
def test_tiny_batches(case, rows):
    inputs = case.inputs(rows)
    ours = both_ways(case, inputs)
    assert_close(ours, both_ways(case.twin(), inputs))
    assert all(t.isfinite().all() and (rows or not t.any()) for t in (*ours[0], *ours[1]))


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded", "negated", "channels last"])
def test_views_of_inputs_and_of_gradients(case, layout):
    def view(x):
        if layout == "expanded":
            return x[:1].expand(x.shape) if x.ndim else x
        if layout == "channels last":
            return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        if layout == "negated":
            return torch.complex(x, -x).conj().imag if x.is_floating_point() else x
        return laid_out(x, layout)

    def run(inputs, prepare):
        inputs = [prepare(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
        outputs = case(*inputs)
        torch.manual_seed(1)
        upstream = [prepare(torch.randn(y.shape).to(y)) for y in outputs]
        return outputs, torch.autograd.grad(outputs, leaves(case, inputs), upstream)

    inputs = case.inputs()
    assert_close(
        run(inputs, view),
        run(inputs, lambda x: view(x).clone(memory_format=torch.contiguous_format)),
    )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_row_shows_and_touches_no_other(case, poison):
    inputs = case.inputs(70)
    clean = both_ways(case, inputs)
    inputs[0].data[3] = poison
    (outputs, grads), (expected, _) = both_ways(case, inputs), both_ways(case.twin(), inputs)
    others = torch.arange(70) != 3
    for ours, theirs, before in zip(outputs, expected, clean[0], strict=True):
        assert torch.equal(ours.isfinite(), theirs.isfinite())
        assert ours.ndim == 0 or torch.equal(ours[others], before[others])
    if not isinstance(case.layer, lv.ReparameterizeKL):  # free bits tie the rows together
        assert torch.equal(grads[0][others], clean[1][0][others])


@pytest.mark.parametrize("name", CASES)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(cpu, threads, name):
    case = CASES[name]()
    inputs = case.inputs(3001)
    torch.manual_seed(1)
    upstream = [torch.randn(y.shape) for y in case(*inputs)]
    runs = []
    for count in (1, 1, 2, 3, 4):
        threads(count)
        outputs = case(*inputs)
        # Torch itself sums a broadcast input's gradient, and free bits.
        wanted = (
            inputs[:1]
            if name in ("reparameterize_kl", "negative_binomial")
            else leaves(case, inputs)
        )
        runs.append(
            (
                outputs[: 1 if name == "ReparameterizeKL" else None],
                torch.autograd.grad(outputs, wanted, upstream),
            )
        )
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_one_output_and_one_input_at_a_time(case):
    inputs = case.inputs()
    everything = leaves(case, inputs)
    for leaf in everything:
        for each in everything:
            each.requires_grad_(each is leaf)
        for ours, theirs in zip(case(*inputs), case.twin()(*inputs), strict=True):
            grads = [
                torch.autograd.grad(scalar([y]), leaf, retain_graph=True, materialize_grads=True)[0]
                if y.requires_grad
                else torch.zeros_like(leaf)
                for y in (ours, theirs)
            ]
            assert_close(*grads)


def test_double_backward(case):
    def penalty_gradients(module):
        loss = scalar([y.sin() for y in module(*inputs)])
        (grad,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return torch.autograd.grad(
            grad.square().mean(), leaves(case, inputs), materialize_grads=True
        )

    inputs = case.inputs()
    torch.testing.assert_close(
        penalty_gradients(case), penalty_gradients(case.twin()), rtol=2e-3, atol=2e-3
    )


def test_double_backward_when_one_input_comes_from_the_other(home):
    mu = torch.randn(3, 2, dtype=torch.float64, device=home, requires_grad=True)
    plain, kept = (
        torch.autograd.grad(
            scalar(lv.reparameterize_kl(mu, 2 * mu, mu, seed=1)), mu, create_graph=again
        )
        for again in (False, True)
    )
    assert_close(kept, plain)
    assert torch.autograd.gradgradcheck(lambda mu: lv.reparameterize_kl(mu, 2 * mu, seed=1), mu)


def test_func_grad_jvp_and_vmap(case):
    x, *rest = (t.detach() for t in case.inputs())
    tangent, stack = torch.randn_like(x), torch.stack([x, x.flip(0), 2 * x])
    expected = both_ways(case, [x.clone().requires_grad_(), *rest])[1][0]
    assert_close(torch.func.grad(lambda x: scalar(case(x, *rest)))(x), expected)
    slope = (expected * tangent).sum()
    assert_close(torch.func.jvp(lambda x: scalar(case(x, *rest)), (x,), (tangent,))[1], slope)
    with forward_ad.dual_level():
        dual = scalar(case(forward_ad.make_dual(x, tangent), *rest))
        assert_close(forward_ad.unpack_dual(dual).tangent, slope)
    each = [case(x, *rest) for x in stack]
    assert_close(
        torch.vmap(lambda x: case(x, *rest))(stack),
        tuple(map(torch.stack, zip(*each, strict=True))),
    )


def test_vmap_draws_different_noise():
    z = torch.vmap(lambda x: lv.reparameterize_kl(x, x)[0], randomness="different")(
        torch.zeros(2, 3, 4)
    )
    assert not torch.equal(z[0], z[1])


def test_batched_gradients(case):
    x, *rest = case.inputs(2)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: case(x, *rest), x, vectorize=v)
        for v in (True, False)
    ]
    assert_close(*jacobians)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    inputs = case.inputs()
    expected = both_ways(case, inputs)[1]
    scalar(checkpoint(case, *inputs, use_reentrant=reentrant)).backward()
    assert_close(tuple(x.grad for x in leaves(case, inputs)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_drawn_noise(home, reentrant):
    x = torch.randn(9, 4, device=home, requires_grad=True)
    z = checkpoint(lambda x: lv.reparameterize_kl(0 * x, x)[0].square(), x, use_reentrant=reentrant)
    z.sum().backward()
    assert_close(x.grad, z)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_grad_scaler(case, home, dtype):
    def run(module):
        scaler = torch.amp.GradScaler(home.type, init_scale=8.0)
        optimizer = torch.optim.SGD(leaves(case, inputs), lr=0)
        optimizer.zero_grad()
        with torch.autocast(home.type, dtype):
            outputs = module(inputs[0].to(dtype), *inputs[1:])
        scaler.scale(scalar(outputs)).backward()
        scaler.step(optimizer)
        return outputs, [x.grad for x in leaves(case, inputs)]

    inputs = case.inputs()
    torch.testing.assert_close(run(case), run(case.twin()), rtol=0.05, atol=0.05)


def test_inference_mode(case):
    inputs = case.inputs()
    with torch.inference_mode():
        outputs = case(*(x.clone() for x in inputs))
    assert_close(outputs, case(*inputs))


@pytest.mark.parametrize("name", CASES)
def test_an_input_changed_before_backward_is_an_error(name):
    case = CASES[name]()
    first, *rest = case.inputs()
    x = first * 1
    loss = scalar(case(x, *rest))
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_outputs_may_be_changed_in_place(case):
    inputs = case.inputs()
    ours = both_ways(case, inputs, lambda *x: [y.mul_(2) for y in case(*x)])
    assert_close(ours, both_ways(case, inputs, lambda *x: [2 * y for y in case(*x)]))


def test_meta_tensors(case):
    inputs = case.inputs()
    expected = both_ways(case, inputs)
    inputs = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in inputs]
    for ours, real in zip(both_ways(case.to("meta"), inputs), expected, strict=True):
        assert [(t.shape, t.dtype, t.is_meta) for t in ours] == [
            (t.shape, t.dtype, True) for t in real
        ]


def test_subclasses_and_zero_tensors(case):
    class Tagged(torch.Tensor):
        pass

    x, *rest = case.inputs()
    tagged = case(x.as_subclass(Tagged), *rest)
    assert type(tagged[0]) is Tagged
    assert_close(tuple(y.as_subclass(torch.Tensor) for y in tagged), case(x, *rest))
    outputs = case(x, *rest)
    zeros = [torch._efficientzerotensor(y.shape, device=y.device) for y in outputs]
    assert not torch.autograd.grad(outputs, x, zeros)[0].clone().any()


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(str(func))
        return func(*args, **kwargs or {})


def test_a_device_with_no_kernel_runs_the_reference(case, monkeypatch):
    """Even under a dispatch mode, where the CPU and CUDA get the registered op."""
    inputs = case.inputs()
    expected = [(y.shape, y.dtype, "meta") for y in case(*inputs)]
    case, inputs = case.to("meta"), [x.to("meta") for x in inputs]
    monkeypatch.setattr(native, "call", None)
    for mode in (contextlib.nullcontext(), names := Names()):
        with mode:
            assert [(y.shape, y.dtype, y.device.type) for y in case(*inputs)] == expected
    assert {name.split(".")[0] for name in names.seen} <= {"aten", "prim", "prims"}


def test_a_dispatch_mode_sees_the_registered_op():
    case = CASES["Guidance"]()
    inputs = case.inputs()
    with Names() as names:
        ours = both_ways(case, inputs)
    ops = {"lvae_fast.guidance_loss.default", "lvae_fast.guidance_loss_backward.default"}
    assert ops <= names.seen
    assert_close(ours, both_ways(case, inputs))


@pytest.mark.parametrize("name", [name for name in CASES if name[0].isupper()])
def test_deepcopy_and_pickle(name):
    case = CASES[name]()
    inputs, layer = case.inputs(), case.layer
    expected = case(*inputs)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        case.layer = clone
        assert_close(case(*inputs), expected)


def test_python_threads(case):
    batches = [case.inputs(500 + i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda inputs: both_ways(case, inputs), batches))
    assert_close(together, [both_ways(case, inputs) for inputs in batches])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers(threads):
    def compute(_=None):
        with torch.no_grad():
            return [case(*inputs) for case, inputs in work]

    threads(2)
    work = [(case, case.inputs(3000)) for case in (make() for make in CASES.values())]
    expected = compute()  # the parent has started its OpenMP threads
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=2, collate_fn=compute, multiprocessing_context="fork", timeout=60
    )
    assert_close(list(loader), [expected] * 2)


def test_hooks_are_noticed():
    layer = torch.nn.Linear(2, 2)
    assert not internals.is_customised(layer) and not internals.has_other_hooks(layer)
    for register in (
        layer.register_forward_hook,
        layer.register_forward_pre_hook,
        layer.register_full_backward_hook,
        layer.register_full_backward_pre_hook,
    ):
        with register(print):
            assert internals.is_customised(layer)
    for register in (
        layer.bias.register_hook,
        layer.bias.register_post_accumulate_grad_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        with register(print):
            assert internals.has_other_hooks(layer)


def test_a_plan_serves_later_calls_with_other_values_and_strides(case):
    both_ways(case, case.inputs(11))
    inputs = [
        laid_out(x.detach(), "transposed").requires_grad_(x.requires_grad) for x in case.inputs(11)
    ]
    assert_close(both_ways(case, inputs), both_ways(case.twin(), inputs))


def test_a_plan_made_for_one_tensor_given_twice_serves_two():
    a, b = (torch.randn(3, 19, requires_grad=True) for _ in range(2))
    for inputs in ((a, a), (a, b)):
        ours, twin = (
            torch.autograd.grad(
                scalar(ops.reparameterize_kl(*inputs, seed=torch.tensor(1))), inputs
            )
            for ops in (lv, lv.reference)
        )
        torch.testing.assert_close(ours, twin)


def test_a_plan_hides_no_error_and_no_change_of_mode():
    x, target = torch.randn(4, 23), torch.rand(4, 23)
    assert lv.reconstruction_loss(x, target, "bernoulli").grad_fn is None
    assert lv.reconstruction_loss(x.requires_grad_(), target, "bernoulli").grad_fn is not None
    with torch.no_grad():
        assert lv.reconstruction_loss(x, target, "bernoulli").grad_fn is None
    assert lv.reconstruction_loss(x.double(), target, "bernoulli").dtype is torch.float64
    with pytest.raises(ValueError, match="target's shape"):
        lv.reconstruction_loss(x, target.T, "bernoulli")
    with pytest.raises(ValueError, match="target is on meta"):
        lv.reconstruction_loss(x, target.to("meta"), "bernoulli")


def test_plans_are_bounded_and_hold_no_tensor():
    x = torch.randn(3, 2, requires_grad=True)
    alive = weakref.ref(x)
    for step in range(1200):
        lv.reparameterize_kl(x, x, clamp=(-1.0, float(step)))[1].backward()
    del x
    assert alive() is None
    assert len(sys.modules["lvae_fast.ops.reparameterize_kl"]._OP.plans) <= 512


def test_saved_tensors_that_come_back_in_another_dtype(case):
    inputs = case.inputs()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.double() if t.is_floating_point() else t, lambda t: t
    ):
        outputs = case(*inputs)
    if isinstance(case.layer, lv.ReparameterizeKL):
        pytest.skip("torch's own ops refuse this")
    grads = torch.autograd.grad(scalar(outputs), leaves(case, inputs))
    assert_close(grads, torch.autograd.grad(scalar(case(*inputs)), leaves(case, inputs)))
