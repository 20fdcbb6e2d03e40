"""A kernel's arguments go by name, and the native side refuses any that it could not use safely."""

import re

import pytest
import torch
from agreement import halves, heads
from cases import CASES, both_ways
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import lvae_fast as lv
from lvae_fast.ops import library, native
from lvae_fast.ops.adam import Update, adam_launch
from lvae_fast.ops.batches import gather
from lvae_fast.ops.confine import confine
from lvae_fast.ops.op import Launch
from lvae_fast.ops.program import Link, Program
from lvae_fast.ops.soft_floor import soft_floor
from lvae_fast.ops.standardize import standardize

GUARD = 4096  # bytes on each side of a tensor
CPU_ALONE = ("warp", "pointwise", "sum", "gather", "shuffle")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Launches(TorchDispatchMode):
    """Runs the ops, and keeps the last launch of each kernel."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in library.REGISTERED:
            launch = library.REGISTERED[func](*args)
            self.found[launch.kernel] = launch
        return func(*args, **kwargs or {})


def update(shape=(3, 5)):
    return Update(*torch.rand(4, *shape), rate=1.0)


def schedule():
    return torch.ones(2, dtype=torch.float64)


@pytest.fixture(scope="module")
def launches():
    """A valid launch of each kernel, on CPU tensors."""
    with Launches() as mode:
        losses = "gaussian", "categorical_loss", "guidance_loss"
        for name in ("reparameterize_kl", *losses, "ClassifierHeads", "warp"):
            case = CASES[name]()
            both_ways(case, case.inputs())
        z, features = torch.rand(6, 4, requires_grad=True), torch.rand(3, 4)
        standardize(z.detach(), *features, z > 0.5)
        near, penalty, _ = confine(z, z[:, 1:], 0.5, reach=0.5, sharpness=1.0, most=2.0)
        (soft_floor(near[0], features[0]).sum() + near.sum() + penalty).backward()
        lv.ops.class_sums(torch.rand(6, 4), torch.ones(6, 2), torch.zeros(2, 3, 3), [2, 3])
    x, out = torch.rand(4, 3), torch.empty(4, 3)
    others = [
        adam_launch([update(), update((7,))], schedule()),
        gather(torch.rand(9, 3), torch.tensor([8, 0, 2, 2]), out),
        Launch("pointwise", dict(function="add", a=x, b=x[0], c=None, constants=[1] * 3, out=out)),
        Launch("sum", dict(x=x, summed=4, inner=3, out=torch.empty(3))),
        Launch("shuffle", dict(n=9, start=2, key=1, out=torch.empty(7, dtype=torch.int64))),
    ]
    return mode.found | {launch.kernel: launch for launch in others}


def run(launch, like=None):
    native.call(torch.zeros(1) if like is None else like, launch)


def changed(launch, **fields):
    return Launch(launch.kernel, launch.fields | fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(source=None, rows=None), "gather: out is missing"),
        (dict(source=None, row=None, out=None), "gather: it has no field row, and rows is missing"),
        (dict(source=[1], rows=None, out=None), r"gather: source must be a tensor, not \[1\]"),
    ],
)
def test_a_wrong_name_or_type_is_named(cpu, fields, message):
    with pytest.raises(TypeError, match=message):
        run(Launch("gather", fields))


def test_an_unknown_kernel_or_member_is_named(cpu, launches):
    with pytest.raises(ValueError, match="no kernel named 'scatter'"):
        run(Launch("scatter", {}))
    with pytest.raises(TypeError, match="pointwise: function cannot be 'sin'"):
        run(changed(launches["pointwise"], function="sin"))
    heads = launches["mlp_forward"]
    network = heads.fields["network"] | dict(activations=["relu", 0])
    with pytest.raises(TypeError, match=r"mlp_forward: network\.activations cannot be"):
        run(changed(heads, network=network))


def test_the_order_of_the_names_does_not_matter(cpu):
    out = torch.empty(2)
    fields = dict(out=out, constants=[0, 0, 0], c=None, b=torch.tensor(4.0), a=torch.ones(2))
    run(Launch("pointwise", dict(fields, function="div")))
    assert out.tolist() == [0.25, 0.25]


def variants(value):
    """Other values for a field, most of them wrong."""
    if isinstance(value, torch.Tensor):
        yield None
        yield from (value.to(dtype) for dtype in (torch.float64, torch.float16, torch.uint8))
        yield value.new_zeros(2, *value.shape)
        yield value.new_zeros(()).expand(value.shape)
        for axis, size in enumerate(value.shape):
            yield value.select(axis, 0)
            for other in (0, size - 1, size + 1):
                yield value.new_zeros(*value.shape[:axis], other, *value.shape[axis + 1 :])
    elif isinstance(value, list | tuple):
        yield from ([], value[:-1], [*value, value[-1]] if value else [3])
    elif type(value) is int:
        yield from (-1, 0, value - 1, value + 1, 2**40)
    elif value is None:
        yield torch.ones(1)


def with_one_change(value):
    """Copies of the fields in which one value, or one entry of a list, is another."""
    yield from variants(value)
    if isinstance(value, dict):
        for name, entry in value.items():
            yield from (value | {name: other} for other in with_one_change(entry))
    elif isinstance(value, list | tuple):
        for i, entry in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in with_one_change(entry))


def guarded(fields, device):
    """The fields with each tensor between two guards, and those guards."""
    guards = []

    def moved(tensor):
        stored = tensor.contiguous() if 0 not in tensor.stride() else tensor.new_zeros(())
        memory = torch.full((2 * GUARD + stored.nbytes,), 0x5A, dtype=torch.uint8, device=device)
        guards.extend([memory[:GUARD], memory[-GUARD:]])
        inside = memory[GUARD:-GUARD].view(stored.dtype).view(stored.shape)
        return inside.copy_(stored.detach()).expand(tensor.shape)

    return pytree.tree_map_only(torch.Tensor, moved, fields), guards


@pytest.mark.parametrize("kernel", native.FIELDS)
def test_any_one_change_is_refused_by_name_or_stays_in_bounds(device, launches, kernel):
    like = torch.zeros(1, device=device)
    on_gpu = native.call(like, lambda kernels, _: kernels.architectures())
    if on_gpu and kernel.startswith(CPU_ALONE):
        pytest.skip("a CPU kernel")
    valid, refused = launches[kernel].fields, 0
    if on_gpu and kernel.startswith("mlp"):  # which saves other arrays there
        network, rows = valid["network"], len(valid["x"])
        widths = [valid["x"].shape[1], *(weight.shape[1] for weight in network["weights"])]
        groups, activations = len(network["weights"][0]), network["activations"]
        size = native.cpu.mlp_saved_on_gpu(rows, groups, widths, activations)
        valid = valid | dict(saved=torch.zeros(size))
    run(Launch(kernel, guarded(valid, device)[0]), like)
    names = "|".join(map(re.escape, native.FIELDS[kernel]))
    for fields in with_one_change(valid):
        fields, guards = guarded(fields, device)
        try:
            run(Launch(kernel, fields), like)
        except (ValueError, IndexError) as error:
            assert re.match(rf"{kernel}: ({names})(\[\d+\])? ", str(error))
            refused += 1
        assert (torch.cat(guards) == 0x5A).all() if guards else refused
    assert refused


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("first", torch.zeros(3, 5).half(), r"first_moments\[1\] must be float32, not float16"),
        ("second", torch.zeros(5, 3), r"second_moments\[1\] must have shape \(3, 5\), .* \(5, 3\)"),
        ("second", torch.zeros(5, 3).T, r"second_moments\[1\] must be contiguous"),
        ("grad", torch.zeros(3, 5).double(), r"grads\[1\] must be float32, not float64"),
        ("parameter", torch.zeros(3, 5).long(), r"parameters\[1\] must be floating point"),
    ],
)
def test_adam_changes_nothing_unless_all_is_right(device, field, value, message):
    updates = [update(), update()._replace(**{field: value})]
    updates = pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), updates)
    before = updates[0].parameter.clone()
    with pytest.raises(ValueError, match=f"adam: {message}"):
        run(adam_launch(updates, schedule().to(device)), before)
    assert torch.equal(updates[0].parameter, before)


@pytest.mark.parametrize("row", [-1, 9])
def test_gather_reads_no_row_outside_its_source(cpu, row):
    with pytest.raises(IndexError, match=f"gather: rows has {row}, but source has 9 rows"):
        run(gather(torch.zeros(9, 2), torch.tensor([0, row]), torch.empty(2, 2)))


def test_a_tensor_without_memory_is_refused(cpu, launches):
    with pytest.raises(TypeError, match="sum: x "):
        run(changed(launches["sum"], x=torch.empty(4, 3, device="meta")))


@pytest.mark.skipif(not (native.FOLDER / "cuda").is_dir(), reason="needs the CUDA build")
def test_the_cuda_kernels_take_no_cpu_tensor(launches):
    with pytest.raises(ValueError, match=r"adam: parameters\[0\] must be on cuda:1, not cpu"):
        launches["adam"](native.cuda(), (1, 0, None, False))


@needs_gpu
def test_the_cpu_kernels_take_no_cuda_tensor(launches):
    with pytest.raises(ValueError, match="sum: x must be on cpu, not cuda:0"):
        run(changed(launches["sum"], x=torch.zeros(4, 3, device="cuda")))


def test_the_cuda_heads_refuse_more_layers_than_they_have_room_for(device):
    like = torch.zeros(1, device=device)
    if not native.call(like, lambda kernels, _: kernels.architectures()):
        pytest.skip("a limit of the CUDA kernels")
    weights, biases = halves([t.to(device) for t in heads(2, [3] * 41)])
    network = dict(weights=weights, biases=biases, activations=["identity"] * 40, slope=0.0)
    x, out = like.new_zeros(4, 3), like.new_zeros(4, 2, 3)
    fields = dict(x=x, classes=None, mask=None, counts=[], network=network, out=out, saved=None)
    with pytest.raises(Exception, match="too many tensors"):
        run(Launch("mlp_forward", fields), like)


def test_a_program_checks_its_kernels_and_its_tables(cpu, launches):
    like, wrong = torch.zeros(1), update()._replace(first=torch.zeros(2))
    with pytest.raises(ValueError, match=r"sum: out must be float32, not float16"):
        Program(like, [changed(launches["sum"], out=torch.empty(3).half())], [update()], schedule())
    with pytest.raises(ValueError, match=r"adam: first_moments\[0\] must have shape"):
        Program(like, [], [wrong], schedule())
    with pytest.raises(ValueError, match="a table must be contiguous"):
        Program(like, [], [update()], schedule(), inputs=[Link(torch.zeros(4, 2), torch.zeros(3))])


@pytest.mark.parametrize("groups", [(), (2,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_program_updates_weights_of_any_dtype_and_grouping(cpu, groups, dtype):
    """Adam can be folded only into a single network's backward pass, in the weights' own dtype."""
    x, weight, bias = torch.randn(5, 4, dtype=dtype), torch.randn(*groups, 3, 4), torch.ones(2, 3)
    grad = torch.empty(weight.shape, dtype=dtype)
    network = dict(
        weights=[weight], biases=[bias if groups else None], activations=["identity"], slope=0.0
    )
    fields = dict(x=x, classes=None, mask=None, counts=[], network=network, saved=None, grad_x=None)
    fields |= dict(grad_out=x.new_ones(5, *groups, 3), grad_weights=[grad], grad_biases=[None])
    # In float64, Adam is given a gradient that starts where the kernel's does.
    seen = grad.view(-1).view(torch.float32)[: weight.numel()].view(weight.shape)
    before, moments = weight.clone(), torch.zeros(2, *weight.shape)
    step = [Launch("mlp_backward", fields)], [Update(weight, seen, *moments, 1.0)], schedule()
    program = Program(x, *step)
    assert ("adam" in program.describe()[0][1:]) == (dtype is torch.float32 and not groups)
    program.run(1)
    assert not torch.equal(weight, before)


@pytest.mark.parametrize(
    ("activations", "each"),
    [
        (["identity"], None),
        (["relu"], 5),
        (["silu", "identity"], 2 * 5),
        (["identity", "silu"], 5 + 2 * 7),
    ],
)
def test_the_size_of_saved_activations(activations, each):
    widths = [5, 7][: len(activations)]
    size = native.cpu.mlp_saved(rows=65, groups=3, widths=widths, activations=activations)
    assert size == (each and 128 * 3 * each)
