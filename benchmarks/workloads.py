"""The matrices that the optimizer benchmarks use, as `{name: [..., in, out] shape}`."""

Shapes = dict[str, tuple[int, ...]]


def transformer(layers: int, width: int) -> Shapes:
    """Unscanned layers of Q, K, V, an output projection and a 4× MLP."""
    layer = dict.fromkeys("qkvo", (width, width))
    layer |= {"up": (width, 4 * width), "down": (4 * width, width)}
    return {f"layer{i}/{name}": shape for i in range(layers) for name, shape in layer.items()}


ONE_DEVICE: dict[str, Shapes] = {
    "GPT-2 layers": transformer(2, 768),
    "Experts": {f"up{i}": (512, 256) for i in range(24)}
    | {f"down{i}": (256, 512) for i in range(24)},
    "Per-head blocks": {f"block{i}": (768, 64) for i in range(96)},
    "Small model": transformer(6, 192),
}

ACCELERATOR: dict[str, Shapes] = {
    "Llama-8B layer": {"q": (4096, 4096), "k": (4096, 1024), "v": (4096, 1024), "o": (4096, 4096)}
    | {"gate": (4096, 14336), "up": (4096, 14336), "down": (14336, 4096)},
    "Square, 4096": dict.fromkeys("ab", (4096, 4096)),
    "4:1, 2048×8192": dict.fromkeys("abcd", (2048, 8192)),
    "Per-head, 4096×128": {f"head{i}": (4096, 128) for i in range(32)},
    "GPT-2 layers": transformer(2, 768),
}
