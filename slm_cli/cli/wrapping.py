"""Word wrap for text that arrives in pieces."""

from collections.abc import Callable

from rich.cells import cell_len

_TAB_STOP = 8
_JOINER = "\u200d"  # makes one emoji of its two neighbours
_NEVER_FIRST = "、。，．！？：；）」』】》"  # Chinese and Japanese start no line with these


class WordWrapper:
    """Holds back the word that is being written, until it is known which line it fits on.

    The result does not depend on how the text is cut into pieces. Only a word that is longer than a line is
    broken. Chinese and Japanese, which have no spaces, may break after any character.
    """

    def __init__(self, width: Callable[[], int]) -> None:
        """`width` gives the columns of a line. It is asked for each piece, as a window may be resized."""
        self._current_width, self._width = width, width()
        self._column = 0
        self._gap = self._word = ""  # held back: the white space before the word, and the word so far

    def push(self, text: str) -> str:
        """What can be shown now."""
        self._width, shown = self._current_width(), []
        for character in text:
            if character == "\n":
                shown += [self.flush(), "\n"]
                self._column, self._gap = 0, ""
            elif character in " \t":
                shown.append(self.flush())
                self._gap += character
            else:
                if self._starts_a_word(character) or cell_len(self._word + character) > self._width:
                    shown.append(self.flush())
                self._word += character
        return "".join(shown)

    def flush(self) -> str:
        """The word that was held back, after its gap or on a new line."""
        if not self._word:
            return ""
        word_start = len((" " * self._column + self._gap).expandtabs(_TAB_STOP))
        gap, word, length = self._gap, self._word, cell_len(self._word)
        if word_start + length > self._width:
            gap, word_start = "\n" if self._column else "", 0
        self._column, self._gap, self._word = word_start + length, "", ""
        return gap + word

    def _starts_a_word(self, character: str) -> bool:
        if not self._word or self._word.endswith(_JOINER) or character in _NEVER_FIRST:
            return False
        return cell_len(character) == 2 or (character.isalnum() and cell_len(self._word[-1]) == 2)
