"""A budget is the real peak, as PyTorch's profiler sees it, and is spent on what is dear."""

import contextlib
import io
import re
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import MIB, tensor_peak_of
from checkpointing import rematerialize
from tests.oracle import assert_same, leaf, rotation

pytestmark = pytest.mark.host


class Job:
    """Runs a loss plainly or in a region, and holds the region to the plain gradients."""

    def __init__(self, make, *args):
        torch.manual_seed(0)
        self.loss, self.weights = make(*args)
        self.plain = self.peak(contextlib.nullcontext())

    def peak(self, region):
        def step():
            torch.manual_seed(1)
            with region as self.report:
                loss = self.loss()
            loss.backward()

        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            peak = tensor_peak_of(step, "cpu") * MIB
        self.warnings = [str(w.message) for w in caught if "rematerialize" in str(w.message)]
        found = [weight.grad for weight in self.weights]
        assert_same(found, vars(self).setdefault("expected", found))
        return peak

    def within(self, budget, **options):
        return self.peak(rematerialize(memory_budget=budget, **options))


def test_the_measured_peak_ignores_what_an_earlier_measurement_left():
    left = []
    tensor_peak_of(lambda: left.append(torch.empty(MIB, dtype=torch.uint8)), "cpu")
    assert tensor_peak_of(lambda: (left.clear(), torch.empty(MIB, dtype=torch.uint8)), "cpu") == 1


def stack(layers=16, vocabulary=0, around=lambda block, h: block(h)):
    def make():
        inner = nn.Linear(64, 256, bias=False), nn.GELU(), nn.Linear(256, 64, bias=False)
        return nn.Sequential(nn.LayerNorm(64), *inner)

    blocks, x = nn.ModuleList(make() for _ in range(layers)), torch.randn(256, 64)
    head, labels = torch.randn(64, vocabulary), torch.randint(vocabulary or 1, (256,))

    def loss():
        h = 2 * x
        for block in blocks:
            h = h + around(block, h)
        return F.cross_entropy(h @ head, labels) if vocabulary else h.square().mean()

    return loss, list(blocks.parameters())


def recurrence(steps=150, collects=False):
    w, start = rotation(64), leaf(64, 64)

    def loss():
        h, outputs = start, []
        for _ in range(steps):
            h = h + 0.1 * F.dropout(torch.sin(h @ w), 0.1)
            outputs += [h[:8].tanh()] * collects
        return torch.stack(outputs).square().sum() if collects else h.square().sum()

    return loss, [w, start]


def convolutions():
    """Its largest tensors come first."""
    layers, x = [], torch.randn(4, 8, 32, 32)
    for stride in (1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1):
        layers += [nn.Conv2d(8, 8, 3, stride, 1), nn.GroupNorm(2, 8), nn.SiLU()]
    net = nn.Sequential(*layers).float()
    return lambda: net(x.float()).square().mean(), list(net.parameters())


def tied():
    """Backward holds two gradients of the embedding, and their sum."""
    table, words = leaf(2000, 64), torch.randint(2000, (16,))
    blocks = nn.Sequential(*(nn.Tanh() for _ in range(200)))
    return lambda: F.cross_entropy(blocks(F.embedding(words, table)) @ table.T, words), [table]


def tables():
    """Each step saves parts of two large tensors that were made before the first."""
    w, start = leaf(24, 1, 1), leaf(32, 64)

    def loss():
        h = start
        for _ in range(4):
            decays, inputs = (w * h).sigmoid(), (w * h).cos()
            for decay, x in zip(decays.unbind(), inputs.unbind()):
                h = torch.sin(decay * h + x * h)
        return h.sum()

    return loss, [w, start]


def recurrent_layers(kind):
    layers, x = kind(32, 64, 6).float(), torch.randn(24, 16, 32, dtype=torch.float32)
    return lambda: layers(x)[0].square().mean(), list(layers.parameters())


JOBS = {
    "stack": (stack,),
    "logits": (stack, 16, 1024),
    "recurrence": (recurrence,),
    "collected": (recurrence, 150, True),
    "convolutions": (convolutions,),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_budget_is_met_or_warned_of_and_a_larger_one_never_recomputes_more(name):
    job, recomputed = Job(*JOBS[name]), []
    for share in (1.5, 0.9, 0.7, 0.55, 0.4, 0.3, 0.2, 0.1):
        peak = job.within(share * job.plain)
        assert peak <= 1.02 * share * job.plain or (share < 0.55 and len(job.warnings) == 1)
        assert 0.93 * peak <= job.report.peak_bytes <= 1.35 * peak
        recomputed += [job.report.recomputed] * (not job.warnings)
    assert recomputed[0] == 0 < recomputed[-1] and recomputed == sorted(recomputed)


@pytest.mark.parametrize("name", JOBS)
def test_a_budget_that_cannot_be_met_names_one_that_can(name):
    job = Job(*JOBS[name])
    lowest = job.within(1000)
    (message,) = job.warnings
    assert "memory_budget" in message and lowest < 0.5 * job.plain
    least = int(re.search(r"would do is (\d+)", message)[1])
    assert job.within(least) <= least <= 1.6 * lowest and not job.warnings


@pytest.mark.parametrize(
    "make", [(tied,), (tables,), (recurrent_layers, nn.LSTM), (recurrent_layers, nn.GRU)]
)
def test_no_budget_is_exceeded_in_silence(make):
    job = Job(*make)
    assert job.within("100%") <= 1.02 * job.plain + 2 * MIB
    for share in (0.9, 0.7, 0.5, 0.4, 0.3):
        assert job.within(share * job.plain) <= 1.03 * share * job.plain or job.warnings
        assert ("budget (missed)" in str(job.report)) == bool(job.warnings)
        assert job.report.recomputed <= 16 * job.report.operators


def test_a_share_recomputes_about_as_much_as_the_same_bytes():
    job = Job(stack)
    job.within("50%")
    under_the_share = job.report.recomputed
    job.within(job.report.saved_bytes // 2)
    # Under a share, the Python recorder sets aside 4 MiB of this small budget for its sketches.
    most = 1.3 if job.report.recorder == "native" else 1.4
    assert under_the_share <= most * job.report.recomputed


def test_kept_modules_do_not_inflate_the_peak():
    job = Job(stack)
    assert job.within(None, keep=nn.Sequential) >= 0.85 * job.report.peak_bytes


def test_a_share_is_of_what_autograd_would_hold():
    job = Job(recurrence)
    assert 0.4 < job.within("50%") / job.report.saved_bytes <= 0.5 and not job.warnings
    job.within(" 100 %")
    assert job.report.recomputed == 0


def test_auto_on_the_cpu_is_no_budget():
    job = Job(recurrence)
    assert job.within("auto") == job.within(None) < 0.3 * job.plain


@pytest.mark.parametrize("budget", ["0%", "-5%", "0.5", "half", 0.5, -1, True])
def test_a_bad_budget_is_named(budget):
    with pytest.raises((TypeError, ValueError), match="memory_budget"):
        rematerialize(memory_budget=budget)


@pytest.mark.parametrize("vocabulary", [0, 1024])
@pytest.mark.parametrize("layers", [10, 40])
def test_the_default_takes_no_more_than_a_region_on_every_layer(layers, vocabulary):
    by_hand = Job(stack, layers, vocabulary, lambda *a: checkpoint(*a, use_reentrant=False))
    assert Job(stack, layers, vocabulary).within(None) <= 1.1 * by_hand.plain


def test_the_peak_of_the_default_as_a_budget_replays_nothing_twice_beside_large_logits():
    job = Job(stack, 16, 4096)
    job.within(int(1.05 * job.within(None)))
    assert job.report.recomputed <= job.report.operators


def products_in(run):
    with torch.profiler.profile() as profile:
        run()
    # A dispatch mode, as the Python recorder is, makes each call show twice.
    products = [event for event in profile.events() if event.name == "aten::mm"]
    return sum(all(c.name != "PythonDispatchMode" for c in e.cpu_children) for e in products)


def products_of(job, region):
    def step():
        with region:
            loss = job.loss()
        loss.backward()

    return products_in(step)


def test_cheap_results_go_before_products():
    job = Job(stack)
    plain = products_of(job, contextlib.nullcontext())
    assert products_of(job, rematerialize(memory_budget=0.7 * job.plain)) <= plain + 1
    assert products_of(job, rematerialize(memory_budget=0.3 * job.plain)) > plain + 10


@pytest.mark.parametrize(
    "keep", [torch.ops.aten.mm, [torch.ops.aten.mm.default], nn.Linear], ids=str
)
def test_what_keep_names_is_never_recomputed(keep):
    job = Job(stack)
    assert job.within(None, keep=keep) < 0.8 * job.plain and not job.warnings
    assert products_of(job, rematerialize(keep=keep)) == products_of(job, contextlib.nullcontext())
    assert not nn.modules.module._global_forward_hooks


def test_keep_takes_one_module_and_survives_its_failure():
    kept, other, h = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), leaf(3, 4)
    with rematerialize(keep=kept, block_size=7):
        with pytest.raises(RuntimeError):
            kept(torch.ones(5))
        for _ in range(10):
            h = other(kept(h).sin()).sin()
    assert 45 <= products_in(h.sum().backward) <= 50


@pytest.mark.parametrize(
    ("keep", "words"),
    [("mm", "torch.ops.aten.mm"), (torch.mm, "torch.ops"), (torch.ops.aten.linear, "addmm")],
)
def test_a_bad_keep_gets_the_remedy(keep, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rematerialize(keep=keep)


def trajectory(where, steps=120):
    up, down, start = leaf(32, 128), leaf(128, 32), torch.randn(32, 32)
    given = torch.zeros(steps + 1, 32, 32)

    def loss():
        path = given.detach() if where == "outside" else torch.zeros_like(given)
        path = path.new_zeros(32, steps + 1, 32).transpose(0, 1) if where == "strided" else path
        path[0] = start
        for t in range(steps):
            h = path[t].clone()
            path[t + 1] = h + 0.01 * torch.sin(h @ up / 5) @ down
        return path[-1].square().mean()

    return loss, [up, down]


@pytest.mark.parametrize("where", ["inside", "outside", "strided"])
def test_a_trajectory_buffer_is_not_copied_for_each_block(where):
    job = Job(trajectory, where)
    assert job.within(None) < 0.8 * job.plain


def test_boundary_conditions_are_replayed():
    def make():
        speed = leaf(64, 64)

        def loss():
            u = torch.ones(64, 64)
            for _ in range(200):
                u = u + 0.1 * torch.sin(u.roll(1, 0) * speed)
                u[0], u[-1], u[:, 0] = 0, u[-2], 1
            return u.sum()

        return loss, [speed]

    job = Job(make)
    assert job.within(0.1 * job.plain) <= 0.1 * job.plain
    assert sum(job.report.kept_bytes.values()) < 10_000


@pytest.mark.parametrize("budget", [None, "4 MiB"])
@pytest.mark.parametrize("source", ["load", "numpy"])
def test_batches_that_are_made_inside_are_let_go_of(source, budget):
    file = io.BytesIO()
    torch.save(batch := torch.randn(32, 1024), file)

    def gradient(region):
        torch.manual_seed(0)
        w, h, alive = leaf(1024), torch.zeros(1024), weakref.WeakSet()
        with region:
            for _ in range(80):
                file.seek(0)
                x = torch.load(file) if source == "load" else torch.from_numpy(batch.numpy().copy())
                alive.add(x.untyped_storage())
                h = torch.tanh(h * w + x.mean(0))
                assert len(alive) <= 16
        return torch.autograd.grad(h.sum(), w)

    assert_same(gradient(rematerialize(memory_budget=budget)), gradient(contextlib.nullcontext()))


@pytest.mark.filterwarnings("error:rematerialize")
@pytest.mark.parametrize("budget", [None, "2 MiB"])
def test_a_training_loop_inside_keeps_few_batches_while_another_graph_lives(budget):
    w, batches = rotation(64), weakref.WeakSet()
    optimizer, data = torch.optim.Adam([w]), torch.randn(64, 64).numpy()
    with rematerialize(memory_budget=budget):
        other = leaf(4).exp().sin()
        for _ in range(40):
            batches.add((h := torch.from_numpy(data.copy())).untyped_storage())
            for _ in range(20):
                h = torch.sin(h @ w)
            h.sum().backward()
            optimizer.step()
    assert len(batches) <= 4
    other.sum().backward()


class OnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.slopes = {"all": [h.cos()]}
        return h.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slopes["all"][0]


@pytest.mark.parametrize("budget", [None, "2 MiB"])
def test_tensors_on_ctx_are_counted_and_warned_of(budget):
    def make():
        start = leaf(128, 128)

        def loss():
            h = start
            for _ in range(60):
                h = OnContext.apply(h) + 1
            return h.sum()

        return loss, [start]

    job = Job(make)
    assert job.within(budget) <= 1.05 * job.report.peak_bytes
    assert ["on ctx" in message for message in job.warnings] == [True]
    assert max(job.report.kept_bytes.values()) == 60 * 128 * 128 * 8


def test_tangents_are_counted():
    w = rotation(128)
    warns = pytest.warns(UserWarning, match="tangents")
    with forward_ad.dual_level(), warns, rematerialize(memory_budget="2 MiB") as report:
        h = forward_ad.make_dual(leaf(128, 128), torch.randn(128, 128))
        for _ in range(40):
            h = torch.sin(h @ w)
    assert report.peak_bytes > report.kept_bytes["forward-mode tangents"] >= 40 * h.nbytes


def test_the_report_finds_the_peak_and_foresees_other_budgets(tmp_path):
    job = Job(stack, 16, 1024)
    job.within(None)
    report, text = job.report, str(job.report)
    for parts in (report.peak_by_kind, report.peak_by_source):
        assert 0.98 * report.peak_bytes <= sum(parts.values()) <= report.peak_bytes
    assert re.search(r"test_budgets.py:\d+ in loss, add +\d", text)
    assert "peak (backward" in text
    job.within(0.55 * job.plain)
    report = job.report
    smaller, larger = re.findall(r"with a budget of .* about (\d+)%", str(report))
    for factor, foreseen in ((2 / 3, smaller), (3 / 2, larger)):
        job.within(factor * report.peak_bytes)
        assert abs(int(re.search(r"time +(\d+)%", str(job.report))[1]) - int(foreseen)) <= 25
    pytest.importorskip("matplotlib")
    lines = report.plot(tmp_path / "memory.png").axes[0].lines
    assert (tmp_path / "memory.png").stat().st_size
    assert max(lines[1].get_ydata()) * MIB == pytest.approx(report.peak_bytes, rel=0.05)


@pytest.mark.parametrize("budget", [None, "1 MiB"])
def test_a_tensor_that_backward_never_reaches_keeps_no_earlier_state_alive(budget):
    w, h, states = rotation(64), leaf(64, 64), weakref.WeakSet()
    with rematerialize(memory_budget=budget) as report:
        for _ in range(400):
            states.add((h := torch.sin(h @ w)).untyped_storage())
        unreached = h.cos().exp()
    loss, h = h.sum(), None
    loss.backward()
    assert len(states) <= 2 and report._usage.states <= 2 * unreached.nbytes


def test_a_second_backward_is_within_the_budget_too():
    loss, weights = recurrence(120)

    def twice():
        with rematerialize(memory_budget="768 KiB"):
            total = loss()
        assert_same(*(torch.autograd.grad(total, weights, retain_graph=True) for _ in range(2)))

    twice()  # The first sketch makes the weights of its projection, which then stay.
    assert tensor_peak_of(twice, "cpu") <= 0.75 + 4 * 32 / 1024  # The four gradients are extra.
