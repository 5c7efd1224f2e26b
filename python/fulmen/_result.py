"""What a command returns."""

import html
from collections.abc import Mapping
from typing import Any


class Result(dict[str, Any]):
    """What a command prints under `--json`. A notebook displays it as the command's report, if it has one."""

    report_html: str | None
    """The report, as a whole HTML page."""

    def __init__(self, values: Mapping[str, Any], report_html: str | None = None) -> None:
        super().__init__(values)
        self.report_html = report_html

    def _repr_html_(self) -> str | None:
        if self.report_html is None:
            return None
        # The frame keeps the page's styles out of the notebook, and its sandbox allows no script.
        return (
            f'<iframe sandbox="" title="Report" srcdoc="{html.escape(self.report_html)}" '
            'style="width: 100%; height: 40em; border: 0; background: white"></iframe>'
        )
