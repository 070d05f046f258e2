"""Lambert's continued fraction for tanh x / x, cut at depth 12, as two polynomials in x².

It is exact to float32 up to `LIMIT`, where tanh rounds to 1, and unlike a call to libm it
vectorises. The highest power comes first, and each polynomial's constant term is 1.
"""

LIMIT = 9.0
_SCALE = 7905853580625
NUMERATOR = tuple(c / _SCALE for c in (1, 4095, 2552550, 523783260, 41247931725, 1159525191825))
DENOMINATOR = tuple(
    c / _SCALE for c in (91, 120120, 41351310, 5237832600, 252070693875, 3794809718700)
)
