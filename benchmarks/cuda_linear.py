"""Milliseconds for all the linear layers of a model but its head, as one CUDA graph.

QSpec's columns include the norm, Hadamard, quantization, gating and residual, at groups of 64;
"products" leaves out the kernels that prepare the rows. Humming (pip install humming-kernels)
multiplies 16-bit floats by 4-bit weights and does nothing else.
"""

import argparse
import functools
import importlib.util

import torch
from cuda_setup import graph_ms, header, numbers, random_backend, row

from qspec_llm.api.loading import read_config
from qspec_llm.backends.cuda import tiles
from qspec_llm.backends.cuda.linear import linear_launches
from qspec_llm.core.ops import Buffer


def humming_layers(shapes, group):
    from humming.layer import HummingLayer

    layers = []
    for outputs, inputs in shapes:
        weights = {"dtype": "int4", "group_size": group}
        layer = HummingLayer(outputs, inputs, weights, torch_dtype=torch.float16).cuda()
        layer.load_from_unquantized(torch.randn(outputs, inputs, device="cuda").half())
        layer.transform()
        layers.append(layer)
    return layers


def humming_calls(layers, rows, invariant):
    widths = {layer.shape_k for layer in layers}
    inputs = {width: torch.randn(rows, width, device="cuda").half() for width in widths}
    mode = {"use_batch_invariant": True} if invariant else None
    return [functools.partial(each, inputs[each.shape_k], compute_config=mode) for each in layers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a model's config.json")
    parser.add_argument("--rows", type=numbers, default=[1, 8, 16, 32, 64, 128, 256, 2048])
    parser.add_argument("--peer-group", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=25)
    arguments = parser.parse_args()
    config, most = read_config(arguments.config), max(arguments.rows)
    backend, _ = random_backend(config, max_num_batched_tokens=most, max_model_len=256)
    program, scratch, device = backend.program, backend.scratch, backend.device
    if most > backend.limits.rows:
        parser.error(f"a part holds at most {backend.limits.rows} rows")
    products = [product for listed in backend.weights.products.values() for product in listed]
    products = [product for product in products if product.op.target != Buffer.LOGITS]
    peers = []
    if importlib.util.find_spec("humming"):
        shapes = [
            (product.matrix.outputs, program.widths[product.op.source]) for product in products
        ]
        peers = humming_layers(shapes, arguments.peer_group)

    def ours(rows, bits):
        for buffer in scratch.buffers.values():
            buffer.normal_()
        given = (program, scratch, scratch.buffers, tiles.bucket(rows), bits, False, device.int4)
        return [launch for product in products for launch in linear_launches(product, *given)]

    print(f"{arguments.config} on {backend.name}" + ("" if peers else "; Humming is not installed"))
    header("Rows", "A16", "A16 products", "A8", "A4", "Humming", "Humming, batch-invariant")
    for rows in arguments.rows:
        wide = ours(rows, 16)
        columns = [wide, wide[1::2], ours(rows, 8), ours(rows, 4)]
        columns += [peers and humming_calls(peers, rows, mode) for mode in (False, True)]
        row(rows, *(graph_ms(device, c, arguments.repeats) if c else None for c in columns))


if __name__ == "__main__":
    main()
