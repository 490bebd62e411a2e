"""Markdown and LaTeX tables escape every character that would act as markup."""

from lit_linreg.engine.report.markup import Grid, as_latex, as_markdown


def test_special_characters_are_escaped():
    grid = Grid(["", "a|b"], [["[x]_1 & 5%", "1"], ["", ""], ["--*\\end", "^~<"]])
    assert as_markdown([[grid]]).splitlines() == [
        r"|  | a\|b |",
        "| :-- | --: |",
        r"| \[x\]\_1 &amp; 5% | 1 |",
        "|  |  |",
        r"| --\*\\end | ^\~&lt; |",
    ]
    assert as_latex([[grid]]).splitlines()[4:7] == [
        r"{[}x]\_1 \& 5\% & 1 \\",
        r"\hline",
        r"-{}-{*}\textbackslash{}end & \textasciicircum{}\textasciitilde{}\textless{} \\",
    ]
