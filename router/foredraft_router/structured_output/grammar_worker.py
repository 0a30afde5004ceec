"""A fork server that checks each grammar in a process of its own, within limits on CPU time and memory.

It builds llguidance's tokenizer once and starts no thread, so a fork is safe and takes milliseconds. The
router sends it a socket for each worker. The server and each worker end when the router closes their socket.
"""

import json
import os
import resource
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import NoReturn

from llguidance import LLTokenizer

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_common.grammars import STACK_BYTES, make_tokenizer
from foredraft_router.structured_output.grammar_task import GrammarTask, Verdict

MEMORY_BYTES = 256 << 20
# A worker that ends after sending this, and before its verdict, has reached a limit.
STARTED = b"+"


def _judge(task: bytes, tokenizer: LLTokenizer | InvalidRequestError) -> Verdict:
    try:
        if isinstance(tokenizer, InvalidRequestError):
            raise tokenizer
        return Verdict(GrammarTask.decode(task).run(tokenizer))
    except InvalidRequestError as error:
        return Verdict.refusal(error)
    except MemoryError:
        raise
    except Exception as error:  # Ending without a verdict would blame the grammar's cost.
        return Verdict.refusal(ForedraftError(f"the grammar could not be written: {error!r}"))


def _limit(cpu_seconds: float) -> None:
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    # Linux dumps no core at this size, not even to a pipe.
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))
    # Its signal ends the process, whatever code is running.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _work(router: socket.socket, tokenizer: LLTokenizer | InvalidRequestError) -> None:
    incoming = router.makefile("rb")
    size, cpu_seconds, niceness = json.loads(incoming.readline())
    task = incoming.read(size)
    os.nice(niceness)

    def answer() -> NoReturn:
        try:
            # Rust reports there that it has no memory left, which is no fault of the router.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            _limit(cpu_seconds)
            router.sendall(STARTED)
            verdict = json.dumps(_judge(task, tokenizer)).encode()
            signal.setitimer(signal.ITIMER_PROF, 0)
            router.sendall(verdict + b"\n")
            router.shutdown(socket.SHUT_WR)
        finally:
            os._exit(0)

    # Less than a verifier has, so that a grammar which overflows its stack does so here.
    threading.stack_size(STACK_BYTES // 2)
    threading.Thread(target=answer).start()
    router.recv(1)


def _serve(folder: str, vocab_size: int, end_token_ids: list[int]) -> None:
    tokenizer: LLTokenizer | InvalidRequestError
    try:
        tokenizer = make_tokenizer(Path(folder), vocab_size, end_token_ids)
    except InvalidRequestError as error:
        tokenizer = error
    # The kernel then reaps the workers.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as router:
            if not os.fork():
                try:
                    control.close()
                    _work(router, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
