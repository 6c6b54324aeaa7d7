"""A workload that speaks each protocol the gateway carries: HTTP on port 80, gRPC on 50051."""

import asyncio
import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

counter = itertools.count(1)
signals = asyncio.Queue()


async def describe(request):
    return JSONResponse({"url": str(request.url), "headers": dict(request.headers)})


async def count(request):
    return JSONResponse(next(counter))


async def digest(request):
    hasher = hashlib.sha256()
    async for chunk in request.stream():
        hasher.update(chunk)
    return JSONResponse(hasher.hexdigest())


async def download(request):
    async def blocks():
        for number in range(int(request.query_params["mib"])):
            yield bytes([number % 256]) * (1 << 20)

    return StreamingResponse(blocks())


async def signal(request):
    signals.put_nowait((await request.body()).decode())
    return JSONResponse(None)


async def events(request):
    """Sends an event for each signal, or after `after` seconds one last event."""

    async def stream():
        yield "data: open\n\n"
        if after := request.query_params.get("after"):
            await asyncio.sleep(float(after))
            yield "data: done\n\n"
            return
        while text := await signals.get():
            yield f"data: {text}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")


async def echo(websocket):
    await websocket.accept()
    async for message in websocket.iter_bytes():
        await websocket.send_bytes(message[::-1])


def chat(requests, context):
    context.set_trailing_metadata([("farewell", "bye")])
    for request in requests:
        if not request:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, "nothing to say")
        yield request.upper()


rpc = grpc.server(ThreadPoolExecutor(4))
handlers = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
rpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", handlers)])
rpc.add_insecure_port("0.0.0.0:50051")
rpc.start()

routes = [
    Route(f"/{f.__name__}", f, methods=["GET", "POST"]) for f in (count, digest, download, signal, events)
]
routes += [WebSocketRoute("/echo", echo), Route("/{path:path}", describe)]
uvicorn.run(Starlette(routes=routes), host="0.0.0.0", port=80, log_level="warning")
