"""A scrolling list of entries that renders only the visible ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import override

from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from localspec.chat.widgets.entries import PaneEntry
from localspec.chat.widgets.palette import DARK, LIGHT, Palette

type LinePosition = tuple[int, int]
"""(index of an entry, index of a line in that entry)."""

WHEEL_LINE_COUNT = 3
_BLANK_LINE = Strip([])


@lru_cache(maxsize=128)
def _render_entry(entry: PaneEntry, width: int, palette: Palette) -> list[Strip]:
    return entry.render_entry(width, palette)


class Pane(Widget):
    @dataclass
    class LineClicked(Message):
        entry: PaneEntry
        entry_index: int
        line_index: int
        x: int

    class Scrolled(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.entries: Sequence[PaneEntry] = ()
        self._top_position: LinePosition | None = None
        """None scrolls automatically to the end."""
        self._visible_positions: list[LinePosition] = []
        self.lines: list[Strip] = []
        self._style_key: object = None
        self._styled_lines: dict[int, tuple[Strip, Strip]] = {}
        """(line, styled line) by `id(line)`. The reference keeps that ID from being reused."""

    @property
    def palette(self) -> Palette:
        return DARK if self.app.current_theme.dark else LIGHT

    @property
    def column_count(self) -> int:
        return max(self.size.width, 8)

    @property
    def is_following(self) -> bool:
        return self._top_position is None

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self._update_lines())

    def set_entries(self, entries: Sequence[PaneEntry]) -> None:
        self.entries = entries
        self._update_lines()

    def follow_end(self) -> None:
        self._top_position = None
        self._update_lines()

    def scroll_lines(self, line_count: int) -> None:
        if self._visible_positions:
            self._top_position = self._offset_position(self._visible_positions[0], line_count)
            self._update_lines()
            self.post_message(self.Scrolled())

    def reveal_line(self, position: LinePosition) -> None:
        if position not in self._visible_positions:
            self._top_position = self._offset_position(position, -self.size.height // 2)
            self._update_lines()

    @override
    def render_lines(self, crop: Region) -> list[Strip]:
        """Cache styled lines: Textual would restyle all in each frame, though most only move."""
        style_key = self.rich_style, self.outer_size.width
        previous = self._styled_lines if style_key == self._style_key else {}
        lines = [self.lines[y] if y < len(self.lines) else _BLANK_LINE for y in crop.line_range]
        styled = {
            id(line): previous.get(id(line)) or (line, self._apply_style(line)) for line in lines
        }
        self._style_key = style_key
        self._styled_lines = styled if len(previous) > 4 * len(self.lines) else previous | styled
        return [styled[id(line)][1].crop(crop.x, crop.right) for line in lines]

    def _apply_style(self, line: Strip) -> Strip:
        padded = Strip([Segment(" " * self.gutter.left), *line])
        styled = padded.adjust_cell_length(self.outer_size.width).apply_style(self.rich_style)
        for line_filter in self.get_line_filters():
            styled = styled.apply_filter(line_filter, self.background_colors[1])
        return styled.simplify()

    def on_resize(self) -> None:
        self._update_lines()

    def on_mouse_scroll_up(self) -> None:
        self.scroll_lines(-WHEEL_LINE_COUNT)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_lines(WHEEL_LINE_COUNT)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y < len(self._visible_positions):
            index, line = self._visible_positions[offset.y]
            self.post_message(self.LineClicked(self.entries[index], index, line, offset.x))

    def _get_entry_lines(self, index: int) -> list[Strip]:
        return _render_entry(self.entries[index], self.column_count, self.palette)

    def _offset_position(self, position: LinePosition, line_count: int) -> LinePosition:
        index, line = position
        line += line_count
        while line < 0 and index:
            index -= 1
            line += len(self._get_entry_lines(index))
        while index + 1 < len(self.entries) and line >= len(self._get_entry_lines(index)):
            line -= len(self._get_entry_lines(index))
            index += 1
        return index, max(line, 0)

    def _update_lines(self) -> None:
        height = self.size.height
        last_index = len(self.entries) - 1
        positions: list[LinePosition] = []
        if height and self.entries:
            end = self._offset_position(
                (last_index, len(self._get_entry_lines(last_index))), -height
            )
            self._top_position = (
                self._top_position if self._top_position and self._top_position < end else None
            )
            index, line = self._offset_position(self._top_position or end, 0)
            while index <= last_index and len(positions) < height:
                stop = min(len(self._get_entry_lines(index)), line + height - len(positions))
                positions += [(index, y) for y in range(line, stop)]
                index += 1
                line = 0
        previous = self.lines
        self._visible_positions = positions
        self.lines = [self._get_entry_lines(index)[line] for index, line in positions]
        y_range = range(max(len(previous), len(self.lines)))
        if changed_ys := [y for y in y_range if previous[y : y + 1] != self.lines[y : y + 1]]:
            self.refresh(
                Region(0, changed_ys[0], self.size.width, changed_ys[-1] - changed_ys[0] + 1)
            )
