"""Send x = 1 to a service until stdin closes, and print a record of each call. Nothing is retried.

Callers take turns to keep their connection, to open one for each request and, if an address is given for it,
to use gRPC: each meets other faults.
"""

import asyncio
import json
import struct
import sys
import time

import aiohttp
import grpc

from ensemble_runtime.protocol.schema import message

URL, CALLERS, PAUSE, GRPC_ADDRESS = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1]}
KINDS = ["new connection", "kept alive", *(["grpc"] if GRPC_ADDRESS else [])]


async def over_http(session):
    try:
        async with session.post(URL, json={"inputs": [{**TENSOR, "data": [1]}]}) as response:
            answer = await response.json()
            return f"{answer['parameters']['revision']} gave {answer['outputs'][0]['data'][0]:g}"
    except KeyError:
        return f"failed: {answer}"
    except Exception as error:
        return f"failed: {error!r}"


async def over_grpc(channel):
    request = message("ModelInferRequest")(
        model_name=URL.split("/")[-2], inputs=[TENSOR], raw_input_contents=[struct.pack("f", 1)]
    )
    try:
        data = await channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
            request.SerializeToString()
        )
    except grpc.RpcError as error:
        return f"failed: {error!r}"
    answer = message("ModelInferResponse").FromString(data)
    (value,) = struct.unpack("f", answer.raw_output_contents[0])
    return f"{answer.parameters['revision'].string_param} gave {value:g}"


async def call(kind, records, stop):
    if kind == "grpc":
        send, connection = over_grpc, grpc.aio.insecure_channel(GRPC_ADDRESS)
    else:
        connector = aiohttp.TCPConnector(force_close=kind == "new connection")
        send, connection = over_http, aiohttp.ClientSession(connector=connector)
    async with connection:
        while not stop.done():
            start = time.time()
            outcome = await send(connection)
            records.append([outcome, kind, start, time.time() - start])
            await asyncio.sleep(PAUSE)


async def main():
    async with asyncio.timeout(30), aiohttp.ClientSession() as session:
        while (await over_http(session)).startswith("failed"):  # kube-proxy learns of a new Service by itself
            await asyncio.sleep(0.1)
    print("started", flush=True)
    records, stop = [], asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    await asyncio.gather(*(call(KINDS[index % len(KINDS)], records, stop) for index in range(CALLERS)))
    print(json.dumps(records))


asyncio.run(main())
