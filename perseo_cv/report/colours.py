"""One colour per family, the same in every plot and every run."""

import colorsys
import zlib

FOREGROUND = "#333333"
GREY = "#b3b3b3"

_FAMILY_COLOURS = {
    # The default candidates, from the palettes of Okabe and Ito (2008) and Paul Tol. The candidates for one kind of
    # data are distinguishable with colour blindness.
    "NBI": "#0072b2",
    "PO": "#56b4e9",
    "PIG": "#009e73",
    "ZINBI": "#cc79a7",
    "LOGNO": "#e69f00",
    "logNO": "#e69f00",
    "logLO": "#b33c00",
    "logTF": "#332288",
    "GA": "#44aa99",
    "BE": "#0072b2",
    "NO": "#ddcc77",
    "LO": "#882255",
    "TF": "#6699cc",
    "BB": "#004488",
    "BI": "#ee99aa",
    # The other families. Each colour maximises the distance from the colours above it.
    "BCCG": "#35d435",
    "GEOM": "#d435d4",
    "GG": "#5d5d14",
    "GU": "#1d871d",
    "IG": "#89e689",
    "NBII": "#5d2014",
    "RG": "#d43550",
    "SHASHo": "#3535d4",
    "WEI": "#dd895f",
    "ZANBI": "#bad435",
    "ZIP": "#b889e6",
    "ZIPIG": "#871d87",
    "logRG": "#2d6a76",
    "logSHASHo": "#866250",
    "BEo": "#745fdd",
    "logGU": "#145d2c",
}


def colour(family: str) -> str:
    """Return the colour of a candidate, such as "#0072b2" for "NBI". Point masses do not change it.

    A log and a logit transform share a colour, as they apply to different kinds of data. The colour of any other
    name is derived from its hash.
    """
    name = family.partition("+")[0].replace("logit", "log")
    if name in _FAMILY_COLOURS:
        return _FAMILY_COLOURS[name]
    hue, lightness, saturation, _ = (byte / 255 for byte in zlib.crc32(name.encode()).to_bytes(4))
    channels = colorsys.hls_to_rgb(hue, 0.3 + 0.4 * lightness, 0.45 + 0.45 * saturation)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
