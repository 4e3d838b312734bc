"""Published encoders as ONNX files, for ONNX Runtime, OpenVINO and graphdsl alike."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import graphdsl as dml
from benchmarks.cpu.cases import CASES, Case
from benchmarks.cpu.peers import PEERS, TITLES, import_peer, onnx_runtime
from benchmarks.cpu.speed import compare
from benchmarks.sizes import minilm_file
from benchmarks.timing import check, short_turns
from benchmarks.transformers.work import Outcome, Rival, Work
from graphdsl.cache import cache_folder
from graphdsl.files import replacing
from models import hub

_TARGET = 1.25
_AS_FAST = 0.95
"""The target for two builds that should do the same work, which leaves 5% for noise."""


@dataclass(frozen=True)
class Encoder:
    case: Case

    @property
    def title(self) -> str:
        return self.case.title

    def time(self, threads: int, rounds: int) -> Outcome:
        result = compare(self.case, threads, list(PEERS), rounds)
        times = {TITLES[name]: x for name, x in zip(PEERS, result.peers, strict=True)}
        return Outcome(result.ours, [Rival(times, self.case.target)], result.error)

    def profile(self, threads: int) -> dml.CostData:
        return dml.CostModel().profile_measure(self.case.build(threads), self.case.inputs())


class OptimisedMiniLM:
    """The file from ONNX Runtime's transformer optimiser, beside that engine and the plain file."""

    title = "MiniLM after ONNX Runtime's optimiser, 128 tokens"

    def time(self, threads: int, rounds: int) -> Outcome:
        case = self._case()
        inputs, peer = case.inputs(), onnx_runtime(case.onnx(), threads)
        model, plain = case.build(threads), CASES["minilm"].build(threads)
        error = check(
            self.title, model(*inputs.values()), plain(*inputs.values()), "the plain file"
        )
        tasks = [functools.partial(run, inputs) for run in (model.run, plain.run, peer)]
        ours, plains, theirs = short_turns(tasks, rounds)
        same = Rival({"graphdsl on the plain file": plains}, _AS_FAST)
        return Outcome(ours, [same, Rival({TITLES["onnxruntime"]: theirs}, 1.0)], error)

    def profile(self, threads: int) -> dml.CostData:
        return Encoder(self._case()).profile(threads)

    def _case(self) -> Case:
        file, plain = optimised_bert(minilm_file()), CASES["minilm"]
        shapes = {name: x.shape for name, x in plain.inputs().items()}
        builder = functools.partial(dml.from_onnx, file, shapes=shapes)
        return replace(plain, builder=builder, published=file.SerializeToString)


def optimised_bert(path: Path | str) -> Any:
    """The `ModelProto` that ONNX Runtime's transformer optimiser makes of a BERT's file."""
    import_peer("onnxruntime")
    optimizer = import_peer("onnxruntime.transformers.optimizer")
    optimised = optimizer.optimize_model(str(path), "bert", opt_level=0)
    optimised.topological_sort()
    return optimised.model


def _exported(repository: str, input: str, shape: tuple[int, ...], part: str) -> Path:
    """The file that PyTorch's exporter writes with its defaults, which is made once and kept."""
    path = cache_folder() / "benchmarks" / f"{repository.replace('/', '--')}.onnx"
    if path.is_file():
        return path
    torch, transformers = import_peer("torch"), import_peer("transformers")
    for name in ("config.json", "model.safetensors"):
        folder = hub.fetch(repository, name, "Leave it out of --rows.").parent
    module = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    module = module.get_submodule(part).eval()
    program = torch.onnx.export(module, kwargs={input: torch.zeros(shape)}, verbose=False)
    # DINOv2's second output is only a slice of its first.
    del program.model.graph.outputs[1:]
    program.model.graph.outputs[0].name = "last_hidden_state"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())
    return path


def _encoder(
    title: str, repository: str, input: str, shape: tuple[int, ...], part: str = ""
) -> Encoder:
    file = functools.partial(_exported, repository, input, shape, part)

    def inputs() -> dict[str, Any]:
        return {input: np.random.default_rng(0).standard_normal(shape, np.float32)}

    case = Case(
        title,
        _TARGET,
        lambda device: dml.from_onnx(file(), device),
        inputs,
        lambda: file().read_bytes(),
    )
    return Encoder(case)


ENCODERS: dict[str, Work] = {
    "minilm": Encoder(replace(CASES["minilm"], target=_TARGET)),
    "minilm_optimised": OptimisedMiniLM(),
    "dinov2": _encoder(
        "DINOv2-small, 224x224", "facebook/dinov2-small", "pixel_values", (1, 3, 224, 224)
    ),
    "whisper": _encoder(
        "Whisper-tiny's encoder, 30 s",
        "openai/whisper-tiny",
        "input_features",
        (1, 80, 3000),
        "encoder",
    ),
}
