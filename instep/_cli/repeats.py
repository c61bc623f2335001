"""Refuses a second value for a flag that takes one, where the parser would drop the first."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

# As in other programs, a later number or choice overrides an earlier one: nobody expects both.
_OVERRIDDEN = (None, "N", "PORT", "SECONDS", "SHARE", "SIZE", "T")


class RefuseRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for flag, count in Counter(given).items():
                if count > 1 and not flag.multiple and flag.metavar not in _OVERRIDDEN:
                    raise typer.BadParameter(
                        f"it is given {count} times, and takes one value.", param_hint=flag.opts[0]
                    )
        return super().parse_args(ctx, args)
