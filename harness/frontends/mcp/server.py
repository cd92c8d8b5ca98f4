"""The protocol on standard input and output.

The Bench runs on the main thread and the protocol on another, so a cancelled call ends as on Ctrl-C.
"""

import asyncio
import logging
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from harness import __version__
from harness.bench import Bench
from harness.files.text import encodable, printable
from harness.frontends.mcp.tools import TOOLS, Offered
from harness.render.report import brief, error_document
from harness.schema.errors import InputError, suggest

_INSTRUCTIONS = "Call describe_definition, write the kernel, then evaluate it until it passes and is fast."


@dataclass
class _Call:
    tool: Offered
    arguments: dict[str, Any]
    on_progress: Callable[[int, int, str], object]
    result: Future[types.CallToolResult] = field(default_factory=Future)
    notices: list[str] = field(default_factory=list)


class _Cancelled(KeyboardInterrupt):
    """Unlike the user's own Ctrl-C, it ends only the call."""


class Agent(logging.Handler):
    """Runs calls one at a time, and keeps the Bench's warnings for their replies."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._running: _Call | None = None

    def on_progress(self, done: int, total: int, definition: str) -> None:
        if self._running:
            self._running.on_progress(done, total, definition)

    def emit(self, record: logging.LogRecord) -> None:
        if self._running:
            self._running.notices.append(f"warning: {printable(record.getMessage())}")

    def serve(self, bench: Bench) -> None:
        """Until standard input closes."""
        signal.signal(signal.SIGUSR1, self._stop_if_cancelled)
        logging.getLogger("harness").addHandler(self)
        threading.Thread(target=lambda: asyncio.run(self._listen()), daemon=True).start()
        while call := self._calls.get():
            with suppress(_Cancelled):
                try:
                    self._running = call
                    self._stop_if_cancelled()
                    result = _answer(bench, call)
                finally:
                    self._running = None
                if call.result.set_running_or_notify_cancel():
                    call.result.set_result(result)

    def _stop_if_cancelled(self, *_: object) -> None:
        if self._running and self._running.result.cancelled():
            self._running = None
            raise _Cancelled

    async def _listen(self) -> None:
        server: Server[Any] = Server(
            "kernel-harness",
            version=__version__,
            instructions=_INSTRUCTIONS,
            on_list_tools=_list_tools,
            on_call_tool=self._call_tool,
        )
        try:
            async with stdio_server() as (reading, writing):
                await server.run(reading, writing, server.create_initialization_options())
        finally:
            self._calls.put(None)

    async def _call_tool(self, context: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name not in TOOLS:
            message = f'there is no tool "{request.name}". {suggest(request.name, TOOLS)}'
            raise MCPError(types.INVALID_PARAMS, encodable(message.strip()))
        loop = asyncio.get_running_loop()
        earlier, last = 0, -1

        def on_progress(done: int, total: int, definition: str) -> None:
            """A call may make several runs, and each counts from 0. The protocol's count must rise."""
            nonlocal earlier, last
            earlier = earlier if done else max(last, 0)
            if earlier + done > last:
                last = earlier + done
                sending = context.session.report_progress(last, earlier + total, definition)
                asyncio.run_coroutine_threadsafe(sending, loop)

        self._calls.put(call := _Call(TOOLS[request.name], request.arguments or {}, on_progress))
        try:
            return await asyncio.wrap_future(call.result)
        finally:
            if call.result.cancel():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


async def _list_tools(*_: object) -> types.ListToolsResult:
    listed = [
        types.Tool(
            name=n,
            description=offered.tool.description,
            input_schema=offered.schema,
            annotations=types.ToolAnnotations(read_only_hint=offered.tool.read_only),
        )
        for n, offered in TOOLS.items()
    ]
    return types.ListToolsResult(tools=listed)


def _answer(bench: Bench, call: _Call) -> types.CallToolResult:
    try:
        report = call.tool.call(bench, call.arguments)
        return _reply(brief(report, call.notices), report.to_dict())
    except InputError as error:
        return _refusal(error)
    except Exception as error:  # one call's fault must not end the session
        logging.getLogger("harness").exception("a call failed")
        return _refusal(InputError(f"the harness failed: {error!r}", remedy="Its standard error has more."))


def _refusal(error: InputError) -> types.CallToolResult:
    return _reply(brief(printable(str(error))), error_document(error), is_error=True)


def _reply(text: str, document: dict[str, Any], is_error: bool = False) -> types.CallToolResult:
    content = types.TextContent(type="text", text=text)
    return types.CallToolResult(content=[content], structured_content=_encodable(document), is_error=is_error)


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return encodable(value) if isinstance(value, str) else value
