import asyncio

import psutil
import pytest

from instep_core.errors import RequestTooLargeError
from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar import compiler
from instep_router.outputs.grammar.spec import GrammarSpec
from instep_router.types.output_spec import Structure, ToolUse


def order(kind, value):
    return GrammarSpec(OutputFormat(), {}, False, ToolUse(), Structure(kind, value, "f"))


def test_a_slow_grammar_is_stopped_and_others_go_on(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_SECONDS", 0.3)
    rules = "".join(f'r{i} ::= r{i + 1} "a"\n' for i in range(4000))
    slow = order("grammar", f'root ::= r0\n{rules}r4000 ::= "a"')
    quick, other = order("regex", "a+"), order("regex", "b+")
    before = set(psutil.Process().children())

    async def main():
        made = compiler.CompilerPool()
        stopped = asyncio.create_task(made.compile(slow))
        await asyncio.sleep(0)
        assert await made.compile(quick) == quick.write()
        assert len(set(psutil.Process().children()) - before) >= 1
        with pytest.raises(RequestTooLargeError, match=r"f takes more than 0\.3 seconds") as caught:
            await stopped
        assert caught.value.field == "f"
        assert await made.compile(other) == other.write()
        made.close()

    asyncio.run(main())
    assert set(psutil.Process().children()) <= before


def test_the_latest_grammars_are_not_compiled_again(monkeypatch):
    monkeypatch.setattr(compiler, "_GRAMMARS_KEPT", 2)
    asked, ask = [], compiler._Process.ask
    monkeypatch.setattr(compiler._Process, "ask", lambda *args: asked.append(1) or ask(*args))

    async def main():
        made, counts = compiler.CompilerPool(), []
        for letter in "abacab":
            spec = order("regex", f"{letter}+")
            assert await made.compile(spec) == spec.write()
            counts.append(len(asked))
        made.close()
        return counts

    assert asyncio.run(main()) == [1, 2, 2, 3, 3, 4]
