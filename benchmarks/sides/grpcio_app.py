"""Takes a request as raw bytes, and returns the answer that was made for it beforehand."""

import pickle
import sys
from pathlib import Path

import grpc
import uvloop


async def serve(port: int, answers: dict[bytes, bytes]) -> None:
    async def infer(request: bytes, context: object) -> bytes:
        return answers[request]

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(infer)
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", {"ModelInfer": handler})
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), pickle.loads(Path(sys.argv[2]).read_bytes())))
