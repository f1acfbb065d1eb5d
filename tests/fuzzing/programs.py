"""Random PyTorch modules with open sizes, state and changed inputs, and the sequences of calls that they get."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fuzzing.examiner import called, delivered
from fuzzing.feeds import Feed
from fuzzing.judge import Verdict, nudged, rounding_step, settled_difference

WIDTH, ROWS, LONGEST = 8, 6, 20

# `y` and the input `x` have the axes batch, token and feature. `picks` is an input of indices, and `tally` of counts.
LAYERS = [
    "y = self.linear(y)",
    "y = self.norm(y)",
    "y = self.conv(y.transpose(1, 2)).transpose(1, 2)",
    "y = F.scaled_dot_product_attention(y, y, y, is_causal=True)",
    "y = y + self.positions[: y.shape[1]]",
    "y = y + self.words(picks).sum(0)",
    "y = F.gelu(y)",
    "y = y * self.cache[picks].sum(0)",
    "y = (y @ y.transpose(1, 2)).softmax(-1) @ y",
    "y = F.relu6(y)",
    "y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-3)",
    "y = y - y.flip(1)",
    "y = y.cumsum(1) / y.shape[1]",
    "y = F.max_pool2d(y[:, None], 3, 1, 1)[:, 0]",
    "y = y + y.index_select(2, picks).sum(2, keepdim=True)",
    "y = torch.cat([y[..., 4:], -y[..., :4]], -1)",
    "y = F.silu(y) + y[:, -1:]",
    "y = torch.where(y > 0.5, y, x)",
    "y = F.normalize(y, dim=-1)",
    "y = y.log_softmax(-1)",
]
EFFECTS = [
    "x.mul_(0.5)",
    "self.calls += 1; y = y * self.calls",
    "self.cache.index_add_(0, picks, y.sum((0, 1)).tanh().expand(2, -1))",
    "x[..., 0] = y[..., 1]",
    "y = y - self.mean; self.mean.mul_(0.5).add_(y.sum((0, 1)).tanh())",
    "tally += picks",
    "self.cache[picks[:1]] = y.sum((0, 1)).tanh()",
    "x.add_(self.linear(x).relu_())",
]
OUTPUTS = ["(y,)", "(y, x)", "(y.sum(1), self.cache * 2)", "(y[..., ::2], tally * self.calls)"]


class Network(torch.nn.Module):
    def __init__(self, statements, outputs):
        super().__init__()
        self.statements, self.outputs = statements, outputs
        self.linear, self.norm = torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)
        self.conv, self.words = torch.nn.Conv1d(WIDTH, WIDTH, 3, padding=1), torch.nn.Embedding(ROWS, WIDTH)
        self.register_buffer("positions", torch.randn(LONGEST, WIDTH))
        self.register_buffer("cache", torch.randn(ROWS, WIDTH))
        self.register_buffer("mean", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("calls", torch.tensor(1))
        self.requires_grad_(False).eval()

    def forward(self, x, picks, tally):
        return self.run({"x": x, "picks": picks, "tally": tally}, lambda y: y)

    def run(self, inputs, between):
        """`between` may change `y` after each statement."""
        scope = {"self": self, "torch": torch, "F": torch.nn.functional, "y": inputs["x"] + 1, **inputs}
        for statement in self.statements:
            exec(statement, scope)
            scope["y"] = between(scope["y"])
        return eval(self.outputs, scope)


@dataclass(frozen=True)
class Program:
    seed: int
    statements: tuple[str, ...]
    outputs: str
    is_open: bool

    def text(self):
        return "; ".join(["y = x + 1", *self.statements, f"return {self.outputs}"])

    def without(self, statement):
        return replace(self, statements=tuple(own for own in self.statements if own != statement))


def random_program(seed):
    """A few consecutive seeds have every statement between them."""
    rng = np.random.default_rng(seed)
    statements = [LAYERS[(3 * seed + at) % len(LAYERS)] for at in range(3)] + [EFFECTS[seed % len(EFFECTS)]]
    statements += [str(rng.choice(choices)) for choices in (LAYERS, EFFECTS) if rng.random() < 0.5]
    rng.shuffle(statements)
    return Program(seed, tuple(statements), OUTPUTS[rng.integers(len(OUTPUTS))], is_open=seed % 4 != 3)


def _inputs(rng, batch=2, tokens=5, pick=1):
    x = rng.standard_normal((batch, tokens, WIDTH), np.float32)
    return {"x": x, "picks": np.int64([pick, rng.integers(2, ROWS)]), "tally": rng.integers(0, 9, 2)}


def _feeds(rng, is_open):
    """A NaN may stay in the state, so it comes last."""
    sizes = [(2, 1), (1, 4), (3, 7), (2, 0), (0, 3), (2, LONGEST), (2, LONGEST + 1), (5, 2), (3, 2)] * is_open
    feeds = [Feed(f"sizes {batch} {tokens}", _inputs(rng, batch, tokens)) for batch, tokens in sizes]
    for pick in (0, ROWS - 1, ROWS, -1, -ROWS, WIDTH, -WIDTH - 1, 2**32):
        feeds.append(Feed(f"picks[0]={pick}", _inputs(rng, pick=pick)))
    for label, value in {"minus ones": -1, "zeros": 0, "large": 30, "fresh": None, "NaN": np.nan}.items():
        feeds.append(Feed(label, arrays := _inputs(rng)))
        if value is not None:
            arrays["x"][(0, 1, 2) if label in ("large", "NaN") else ...] = value
    return feeds


class _Reference:
    """Follows the calls with PyTorch. One that is refused leaves the state as it was."""

    def __init__(self, network, exported):
        self._network, self._exported, self._rng = network, exported, np.random.default_rng(0)

    def _run(self, arrays, nudges=False):
        """Returns the outputs and the inputs afterwards, and the module in its new state."""

        def moved(tensor):
            if not nudges or not tensor.is_floating_point():
                return tensor
            return torch.from_numpy(nudged(self._rng, tensor.numpy(), rounding_step(np.float32), floor=1))

        network = copy.deepcopy(self._network)
        for buffer in network.buffers():
            buffer.copy_(moved(buffer))
        inputs = {name: moved(torch.tensor(array)) for name, array in arrays.items()}
        outputs = {f"output{at}": output for at, output in enumerate(network.run(inputs, moved))}
        return {name: tensor.numpy().copy() for name, tensor in (outputs | inputs).items()}, network

    def verdict(self, feed, reply):
        if reply.error and not reply.is_value_error:
            return Verdict(f"it raises {reply.error}")
        try:
            self._exported(**{name: torch.tensor(array) for name, array in feed.arrays.items()})
            answer, network = self._run(feed.arrays)
        except (AssertionError, IndexError, RuntimeError) as refusal:
            return Verdict("" if reply.error else f"it answers, and PyTorch refuses: {refusal}")
        if reply.error and not feed.arrays["x"].size:
            return Verdict(allowance="raised: an open size is 0, which the export does not trace")
        if reply.error:
            return Verdict(f"PyTorch answers, and it raises {reply.error}")
        fault = settled_difference(reply.outputs | reply.inputs, [answer], lambda: self._run(feed.arrays, True)[0])
        self._network = network
        return Verdict(fault)


def examine_program(process, program):
    """`process` is the `Child` that calls the folder."""
    rng = np.random.default_rng(program.seed)
    torch.manual_seed(program.seed)
    network, cases = Network(program.statements, program.outputs), [_inputs(rng), _inputs(rng, 3, 9)]
    axes = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens", max=LONGEST)}
    shapes = {"x": axes, "picks": None, "tally": None} if program.is_open else None
    example = {name: torch.tensor(array) for name, array in cases[0].items()}
    exported = torch.export.export(copy.deepcopy(network), (), example, dynamic_shapes=shapes)
    with TemporaryDirectory() as scratch:
        torch.export.save(exported, path := Path(scratch, "model.pt2"))
        built, folder = delivered(path, scratch, cases=cases[: 1 + program.is_open])
        if not folder:
            return built
        reference = _Reference(network, exported.module())
        return called(process, folder, built, _feeds(rng, program.is_open), reference.verdict)
