"""Chooses the parts of a grammar that llguidance's lexer may match in one piece.

GBNF has no lexer. llguidance has one, which makes masks quick, but it never ends a lexeme that the
next byte could continue: in `[0-9]+ "0"` it would not get to the zero. So each part without
recursion starts as one lexeme, and is split while it could take a byte that may begin another.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from warmlane_engine.constraints.characters import Ranges, alphabet_of, holds
from warmlane_engine.constraints.gbnf.parser import Node

_MOST_STEPS = 500_000  # Beyond them every character is a lexeme, which is right but slow.


class _TooLargeError(Exception):
    pass


def choose_lexemes(rules: Mapping[str, Node]) -> Callable[[Node], bool]:
    """Returns a test for whether a node, if it is not within a lexeme, is one."""
    regular: dict[Node, bool] = {}
    split: set[Node] = set()

    def is_regular(node: Node) -> bool:
        if node not in regular:
            regular[node] = False  # For a rule that leads back to itself.
            parts = [rules[node.text]] if node.kind == "rule" else node.children
            regular[node] = node.kind != "token" and all(map(is_regular, parts))
        return regular[node]

    def is_lexeme(node: Node) -> bool:
        return is_regular(node) and node not in split

    steps = 0
    try:
        while not is_lexeme(rules["root"]):
            automaton = _Automaton(rules, is_lexeme, steps)
            if not (greedy := automaton.greedy_lexemes()):
                break
            split |= greedy
            steps = automaton.steps
    except _TooLargeError:
        return lambda node: node.kind == "character"
    return is_lexeme


class _Automaton:
    """Takes more than the grammar does: a rule returns to any caller, and no repeat is counted."""

    def __init__(
        self, rules: Mapping[str, Node], is_lexeme: Callable[[Node], bool], steps: int
    ) -> None:
        self.steps = steps  # Also numbers the states.
        self._rules = rules
        self._is_lexeme = is_lexeme
        self._links = defaultdict[int, list[int]](list)  # These read nothing.
        self._reads: dict[int, tuple[Ranges, int, Node]] = {}  # What, where to, in which lexeme.
        self._lexeme_starts: set[int] = set()
        self._rule_ends: dict[str, tuple[int, int]] = {}
        self._after_tokens: list[int] = []
        self._start = self._add(Node("rule", text="root"), self._state(), None)

    def greedy_lexemes(self) -> set[Node]:
        """Those that, after some text, could take a byte with which another may begin."""
        sets = {ranges for ranges, _, _ in self._reads.values()}
        points = [group[0][0] for group in alphabet_of(sets)]
        letters = {ranges: [p for p in points if holds(ranges, p)] for ranges in sets}
        pending = [frozenset([self._start]), frozenset(self._after_tokens)]
        seen, greedy = set(pending), set()
        while pending:
            near = self._reach(pending.pop(), self._lexeme_starts)
            going_on = [self._reads[s] for s in near if s in self._reads]
            far = self._reach(near & self._lexeme_starts, set())
            beginning = [self._reads[s] for s in far if s in self._reads]
            first_bytes = set().union(*(_first_bytes(ranges) for ranges, _, _ in beginning))
            greedy |= {node for ranges, _, node in going_on if _first_bytes(ranges) & first_bytes}
            targets = defaultdict[int, set[int]](set)
            for ranges, target, _ in going_on + beginning:
                for point in letters[ranges]:
                    targets[point].add(target)
            new = set(map(frozenset, targets.values())) - seen
            seen |= new
            pending += new
        return greedy

    def _reach(self, states: Iterable[int], stops: set[int]) -> set[int]:
        reached, pending = set(), list(states)
        while pending:
            if (state := pending.pop()) not in reached:
                self._state()
                reached.add(state)
                pending += () if state in stops else self._links[state]
        return reached

    def _state(self, *links: int) -> int:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise _TooLargeError
        if links:
            self._links[self.steps] += links
        return self.steps

    def _add(self, node: Node, then: int, lexeme: Node | None) -> int:
        """Returns a state from which the node's text leads to `then`."""
        if not lexeme and self._is_lexeme(node):
            self._lexeme_starts.add(start := self._state(self._add(node, then, node)))
            return start
        match node.kind:
            case "character":
                self._reads[start := self._state()] = node.ranges, then, lexeme or node
                return start
            case "token":
                self._after_tokens.append(then)
                return self._state()
            case "sequence":
                for child in reversed(node.children):
                    then = self._add(child, then, lexeme)
                return then
            case "choice":
                return self._state(*(self._add(child, then, lexeme) for child in node.children))
            case "repeat":
                start = self._add(node.children[0], end := self._state(then), lexeme)
                if node.most != 1:
                    self._links[end].append(start)
                return start if node.least else self._state(start, then)
            case "rule" if lexeme:
                return self._add(self._rules[node.text], then, lexeme)
        if node.text not in self._rule_ends:
            start, end = self._rule_ends[node.text] = self._state(), self._state()
            self._links[start].append(self._add(self._rules[node.text], end, None))
        start, end = self._rule_ends[node.text]
        self._links[end].append(then)
        return start


@functools.cache
def _first_bytes(ranges: Ranges) -> frozenset[int]:
    ends = ((chr(low).encode()[0], chr(high).encode()[0]) for low, high in ranges)
    return frozenset(byte for low, high in ends for byte in range(low, high + 1))
