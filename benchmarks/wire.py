"""Times workers on loopback beside bare gRPC with the same mutual TLS, in alternating runs."""

import multiprocessing
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import grpc
import jax.numpy as jnp
import numpy as np
from processes import workers

import fedexec as fx
from fedexec.rpc import Credentials

LARGE, CHUNK = 256 << 20, 1 << 20


def chunks_of(array):
    return (array[start : start + CHUNK].tobytes() for start in range(0, len(array), CHUNK))


def assemble(chunks):
    array, start = np.empty(LARGE, np.uint8), 0
    for chunk in chunks:
        array[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
        start += len(chunk)
    return array


def serve_bare(ports):
    own = Credentials()
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request),
        "Stream": grpc.stream_stream_rpc_method_handler(lambda requests, context: requests),
        "Upload": grpc.stream_unary_rpc_method_handler(lambda chunks, context: assemble(chunks)[-1:].tobytes()),
        "Download": grpc.unary_stream_rpc_method_handler(lambda request, context: chunks_of(np.ones(LARGE, np.uint8))),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Bare", methods)])
    tls = grpc.ssl_server_credentials([(own.key, own.certificate)], own.authority, require_client_auth=True)
    ports.put(server.add_secure_port("127.0.0.1:0", tls))
    server.start()
    server.wait_for_termination()


def alternate(ours, bare, runs, calls=1):
    """Median seconds a call of each, and the median of the runs' ratios."""

    def timed(function):
        marks = [time.perf_counter()]
        for _ in range(calls):
            function()
            marks.append(time.perf_counter())
        return median(np.diff(marks))

    pairs = [(timed(ours), timed(bare)) for _ in range(runs + 1)][1:]
    return *map(median, zip(*pairs, strict=True)), median(a / b for a, b in pairs)


def main():
    own, spawn = Credentials(), multiprocessing.get_context("spawn")
    ports = spawn.Queue()
    for _ in range(2):
        spawn.Process(target=serve_bare, args=[ports], daemon=True).start()
    tls = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
    channels = [grpc.secure_channel(f"127.0.0.1:{ports.get()}", tls, [("grpc.enable_http_proxy", 0)]) for _ in range(2)]
    channel = channels[0]
    echo, upload = channel.unary_unary("/Bare/Echo"), channel.stream_unary("/Bare/Upload")
    download = channel.unary_stream("/Bare/Download")

    total = fx.federated_computation(fx.federated_sum)
    last = fx.federated_computation(lambda x: fx.federated_sum(fx.federated_map(lambda v: v[-1], x)))
    filled = fx.federated_computation(lambda x: fx.federated_map(lambda v: jnp.full(LARGE, v, jnp.uint8), x))
    two, one, large = fx.at_clients([1.0, 2.0]), fx.at_clients([1]), np.ones(LARGE, np.uint8)
    runs = 7
    fresh = [fx.at_clients(stacked=large[None]) for _ in range(runs + 1)]  # the same one would cross only once

    outboxes = [queue.SimpleQueue() for _ in channels]
    streams = [c.stream_stream("/Bare/Stream")(iter(box.get, None)) for c, box in zip(channels, outboxes, strict=True)]

    def echo_on_both():
        for outbox in outboxes:
            outbox.put(b"1234")
        return list(map(next, streams))

    with workers(2) as addresses:
        with fx.remote(addresses):
            ours, bare, ratio = alternate(lambda: total(two), lambda: echo(b"1234"), runs=15, calls=100)
            print(f"scalar sum on two workers {ours * 1e3:.2f} ms, bare round trip {bare * 1e3:.2f} ms: {ratio:.1f}x")
            ours, bare, ratio = alternate(lambda: total(two), echo_on_both, runs=15, calls=100)
            print(f"  beside a bare echo on two open streams at once, {bare * 1e3:.2f} ms: {ratio:.1f}x")
        with fx.remote(addresses[:1]):
            for name, pair in {
                "to": (lambda: last(fresh.pop()), lambda: upload(chunks_of(large))),
                "from": (lambda: filled(one), lambda: assemble(download(b""))),
            }.items():
                ours, bare, ratio = alternate(*pair, runs)
                rates = f"{LARGE / ours / 1e6:.0f} MB/s, bare {LARGE / bare / 1e6:.0f} MB/s"
                print(f"{LARGE >> 20} MiB {name} a worker {rates}: {1 / ratio:.0%}")


if __name__ == "__main__":
    main()
