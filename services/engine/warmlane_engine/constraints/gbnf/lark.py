"""Writes GBNF's rules in Lark, under names of our own, since Lark gives names a meaning."""

from collections.abc import Mapping, Sequence

from warmlane_engine.constraints.characters import as_regex
from warmlane_engine.constraints.gbnf.lexemes import choose_lexemes
from warmlane_engine.constraints.gbnf.parser import Node, Parser


def lark_of(gbnf: str, token_ids: Mapping[str, int], end_ids: Sequence[int]) -> str:
    """Raises ValueError."""
    rules = Parser(gbnf, token_ids, end_ids).rules()
    is_lexeme = choose_lexemes(rules)
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def name_of(node: Node, in_lexeme: bool) -> str:
        if (node, in_lexeme) not in names:
            names[node, in_lexeme] = f"{'T' if in_lexeme else 'r'}{len(names)}"
            pending.append((node, in_lexeme))
        return names[node, in_lexeme]

    def write(node: Node, in_lexeme: bool) -> str:
        if node.kind == "character":
            return f"/{as_regex(node.ranges)}/"
        if not in_lexeme and is_lexeme(node):
            return name_of(node, True)
        if node.kind == "rule":
            return name_of(rules[node.text], in_lexeme)
        is_text = node.kind == "sequence" and {c.kind for c in node.children} == {"character"}
        if in_lexeme and is_text:  # One regex compiles faster than one for each character.
            return f"/{''.join(as_regex(child.ranges) for child in node.children)}/"
        parts = [write(child, in_lexeme) for child in node.children]
        match node.kind:
            case "sequence":
                return " ".join(parts) or '""'
            case "choice":
                return f"({' | '.join(parts)})"
            case "repeat":
                return f"({parts[0]}){{{node.least},{node.most or ''}}}"
        return node.text

    lines = [f"start: {name_of(rules['root'], False)}"]
    while pending:
        key = pending.pop()
        lines.append(f"{names[key]}: {write(*key)}")
    return "\n".join(lines)
