"""GBNF means here what it means to llama.cpp, which has no lexer."""

import itertools
import re

import pytest

from tests.engine.constraints.walks import Language
from warmlane_engine.constraints.gbnf.lark import lark_of
from warmlane_engine.constraints.translation import TranslationError

NESTED = '\nnested ::= "(" nested ")" | "()"'  # No text of the tests has it, but it is recursive.


@pytest.mark.parametrize(
    ("gbnf", "regex", "letters"),
    [
        ('root ::= start "b"\nstart ::= "a"', "ab", "ab"),
        ('root ::= a-b a_b aB\na-b ::= "1"\na_b ::= "2"\naB ::= 3\n3 ::= "3"', "123", "123"),
        ('root ::= n "0"\nn ::= [0-9]+ | "(" n ")"', "[0-9]+0", "01"),
        ('root ::= n "0"\nn ::= digits | "(" n ")"\ndigits ::= [0-9]+', "[0-9]+0", "01"),
        ('root ::= ("a" | "abc" | nested) "bd"' + NESTED, "(a|abc)bd", "abcd"),
        ('root ::= w w "b" | nested\nw ::= "a"{0,2}' + NESTED, "a{0,4}b", "ab"),
        ('root ::= w "è" | nested\nw ::= "é"*' + NESTED, "é*è", "éè"),
        ('root ::= text "ab"\ntext ::= .*', "(?s).*ab", "ab\n"),
        ('root ::= "a" root | ""', "a*", "ab"),
        ('root ::= "a"+? "b"{ 2 }{1,2} "c"{0} []', "a*(bb){1,2}", "abc"),
        (r'root ::= [a\-c] [&&~-] "\x41\u00e9\U0001F98A"?', "[-ac][-&~](Aé🦊)?", "ab-&~"),
        (r'root ::= "\u0009" [^\x00-\x60] "\[\-"', r"\ta\[-", "\ta[-"),
        ('root ::= "b"\r\n# start: "c"\r\nroot ::= ( # why\r\n"a" |\r\n)', "a?", "abc"),
        ('root ::= "\nstart:" | "a"', "a", "a"),
    ],
)
def test_a_grammar_takes_the_same_texts_as_a_regex(gbnf, regex, letters):
    language = Language("grammar", gbnf)
    for length in range(6):
        for text in map("".join, itertools.product(letters, repeat=length)):
            assert (text in language) == bool(re.fullmatch(regex, text)), text


def test_free_text_stays_one_lexeme_where_that_is_right():
    lark = lark_of('root ::= "[" root* "]" | "<" [^>]* ">"', {}, [])
    (line,) = (line for line in lark.splitlines() if "U0010ffff" in line)
    assert line.startswith("T")


def test_tokens_are_named_or_numbered():
    lark = lark_of(
        "root ::= <think> !</think>* <[3,5-7]> <|a|>", {"<think>": 1, "</think>": 2}, [9]
    )
    assert "<[1]> (<[^2,9]>){0,} <[3,5-7]> <|a|>" in lark


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('a ::= "a"', "no rule root"),
        ("root ::= b", "no rule b"),
        ('root ::= "a"\nb ::= "\\q"', "line 2 needs a character or a known escape"),
        ('root ::= ("a"', "closing parenthesis at its end"),
        ('root ::= "a"{2,1}', "at least 2 and at most 1"),
        ("root ::= !<a>", "must give the token's id"),
    ],
)
def test_a_fault_is_named(gbnf, cause):
    with pytest.raises(TranslationError) as error:
        Language("grammar", gbnf)
    assert cause in error.value.args[0]
