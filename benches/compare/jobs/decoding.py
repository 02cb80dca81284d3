"""`decoding.py FOLDER`: greedy decoding with a transformer that is split over the ranks.

The model has GPT-2 small's shape and random bf16 weights. Each rank has some of the attention heads,
hidden units and vocabulary, so a token takes two all-reduces a layer and one to choose it. FOLDER has
the package `deepspeed`, whose all-reduce is compiled from there.
"""

import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.backends.cpu import get_cpu_capability
from torch.nn import functional
from torch.utils import cpp_extension
from turns import in_turn, ratio, report

LAYERS, WIDTH, HEAD, VOCABULARY = 12, 768, 64, 50_304
TOKENS, ROUNDS = 32, 9
LEAST_GAIN = 1.5

Sum = Callable[[torch.Tensor], object]


class Shard:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, share = rank, size, WIDTH // size
        torch.manual_seed(0)
        self.embedding, self.positions = (
            weights(VOCABULARY, WIDTH),
            weights(TOKENS, WIDTH),
        )
        self.words = self.embedding.chunk(size)[rank]
        torch.manual_seed(1 + rank)
        shapes = (
            (3 * share, WIDTH),
            (WIDTH, share),
            (4 * share, WIDTH),
            (WIDTH, 4 * share),
        )
        self.layers = [[weights(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.caches = weights(LAYERS, 2, 1, share // HEAD, TOKENS, HEAD).unbind()

    def next_token(self, token: int, place: int, add_up: Sum) -> int:
        state = self.embedding[token] + self.positions[place]
        for (split, merge, widen, narrow), cache in zip(
            self.layers, self.caches, strict=True
        ):
            projected = split.mv(normalised(state)).view(3, 1, -1, 1, HEAD)
            cache[..., place : place + 1, :] = projected[1:]
            keys, values = cache[..., : place + 1, :]
            heads = functional.scaled_dot_product_attention(projected[0], keys, values)
            add_up(attended := merge.mv(heads.flatten()))
            state += attended
            add_up(fed := narrow.mv(functional.gelu(widen.mv(normalised(state)))))
            state += fed
        score, word = self.words.mv(normalised(state)).max(0)
        best = torch.zeros(self.size, 2)
        best[self.rank] = torch.tensor([score, word + self.rank * len(self.words)])
        add_up(best)
        return int(best[best[:, 0].argmax(), 1])


def weights(*shape: int) -> torch.Tensor:
    return (0.02 * torch.randn(shape)).bfloat16()


def normalised(state: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(state, [WIDTH])


def deepspeed_sum(folder: Path) -> Sum:
    # It builds without, and then dies at its first call.
    if platform.machine() == "x86_64" and get_cpu_capability() != "AVX512":
        raise RuntimeError("it needs AVX-512")
    sources = folder / "deepspeed/ops/csrc/cpu"
    module = cpp_extension.load(
        "deepspeed_shm_comm",
        [str(sources / "comm" / it) for it in ("shm_interface.cpp", "shm.cpp")],
        extra_cflags=["-O2", "-fopenmp"],
        extra_include_paths=[str(sources / "includes")],
    )
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    dist.barrier()
    module.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # It would leave its segments behind.
    ours = f"deepspeed_*_{os.environ['MASTER_PORT']}_{dist.get_rank()}"
    for segment in Path("/dev/shm").glob(ours):
        segment.unlink()
    return torch.ops.deepspeed.inference_all_reduce_.default


@torch.inference_mode()
def main(folder: Path) -> None:
    dist.init_process_group("allhands")
    sums: dict[str, Sum] = {
        "allhands": dist.all_reduce,
        "Gloo": partial(dist.all_reduce, group=dist.new_group(backend="gloo")),
    }
    try:
        sums["DeepSpeed"] = deepspeed_sum(folder)
    except (RuntimeError, ImportError) as error:
        report(f"DeepSpeed's all-reduce does not run here: {error}")
    shard, texts = Shard(dist.get_rank(), dist.get_world_size()), set()

    def decode(add_up: Sum) -> None:
        tokens = [0]
        for place in range(TOKENS):
            tokens.append(shard.next_token(tokens[-1], place, add_up))
        texts.add(tuple(tokens))

    times = in_turn({name: partial(decode, it) for name, it in sums.items()}, ROUNDS)
    if len(texts) > 1 or len(set(*texts)) < TOKENS // 4:
        sys.exit(f"the contenders must decode one text, of many words: {texts}")
    report("| All-reduce | Tokens a second | Multiple of Gloo's |\n|---|--:|--:|")
    for name, seconds in times.items():
        report(
            f"| {name} | {TOKENS / median(seconds):.1f} | {ratio(times, 'Gloo', name):.2f} |"
        )
    dist.destroy_process_group()
    if ratio(times, "Gloo", "allhands") < LEAST_GAIN:
        sys.exit(f"the target of {LEAST_GAIN} was missed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
