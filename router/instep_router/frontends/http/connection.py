"""Hangs up on a caller who stalls, whether in sending a request or in reading an answer."""

import asyncio
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from instep_core.runtime.timers import Countdown
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.refusals import refusal_object
from instep_router.frontends.stalls import SLOWEST_BYTES_PER_SECOND, upload_stalled


class TimeoutProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with timeouts for uploads and for unread responses.

    Its timers run only while bytes are overdue, so a stream that is read pays nothing.
    """

    def __init__(self, *args: Any, timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout = timeout
        self._upload: Countdown | None = None
        self._download: Countdown | None = None
        self._received = 0
        self._begun = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.scheme == "http":
            # Or the last bytes of an unread answer would keep a closing socket for ever.
            transport.set_write_buffer_limits(high=1)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._upload, self._download):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._upload is None:  # Blank lines begin no message, yet stop the keep-alive timer.
            self._expect_request()
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._begun = True
        self._expect_request()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._begun = False
        if self._upload:
            self._upload.cancel()
            self._upload = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        if self._download:
            self._download.cancel()
        super().resume_writing()

    def _expect_request(self) -> None:
        if self._upload:
            self._upload.cancel()
        self._received = 0
        self._upload = Countdown(self._timeout, self._check_upload)

    def _check_upload(self) -> None:
        cycle = self.cycle
        # A request behind another is not read until that one has its answer.
        waits_its_turn = self.pipeline or (
            cycle and not cycle.more_body and not cycle.response_complete
        )
        if waits_its_turn or self._received >= SLOWEST_BYTES_PER_SECOND * self._timeout:
            self._expect_request()
            return
        if self._begun and not (cycle and cycle.scope is self.scope and cycle.response_started):
            failure = describe(upload_stalled(self._timeout))
            body = orjson.dumps(refusal_object(dict(self.scope), failure))
            self.transport.write(
                b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n"
                b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self.transport.close()

    def _expect_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._download = Countdown(self._timeout, self._check_download, unsent)

    def _check_download(self, unsent_before: int) -> None:
        taken = unsent_before - self.transport.get_write_buffer_size()
        if taken >= SLOWEST_BYTES_PER_SECOND * self._timeout:
            self._expect_reading()
        else:
            self.transport.abort()
