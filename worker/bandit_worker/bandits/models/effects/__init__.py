"""The model of `contextual`: a regression for each group that an arm belongs to, summed.

    score(x, a) = Σₖ mₖ(a) θ[gₖ(a)] · φ(x)

φ(x) has the context's terms. The groups g are all arms together, the arm's brand and the like, and the arm
itself. docs/contextual.md describes it.
"""
