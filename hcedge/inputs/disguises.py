"""Undoing the Unicode tricks that leave a caption readable to a person and turn it into other tokens.

A general normaliser would also rewrite real Russian, Greek, Persian, Hindi and emoji. So Unicode's properties say
what a character is, and the rules here decide where it is a disguise.
"""

import unicodedata

import regex

_EMOJI = r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}]"
_UNJOINED_SCRIPTS = ("Latn", "Cyrl", "Grek", "Armn", "Cher", "Copt", "Lisu", "Hani", "Zyyy", "Zinh")
_SHAPED = r"[[\p{L}\p{M}]--[" + "".join(rf"\p{{scx={script}}}" for script in _UNJOINED_SCRIPTS) + "]]"
_UNSPACED = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_RIGHT_TO_LEFT = r"[[\p{bc=R}\p{bc=AL}]--\p{Cf}]"
_INVISIBLE = regex.compile(
    rf"""(?V1x)
    (?P<meaningful>
        (?<={_EMOJI}) [\ufe0e\ufe0f\u200d]+                                   # emoji sequences
      | (?<=[0-9\#*]) \ufe0f (?=\u20e3)                                       # keycaps
      | (?<=\U0001f3f4) [\U000e0020-\U000e007e]+ \U000e007f                   # flags of regions
      | (?<={_SHAPED}) [\u200c\u200d] | [\u200c\u200d] (?={_SHAPED})          # joiners in Persian and Indic scripts
      | (?<=[\p{{L}}&&[\p{{Han}}\p{{Mongolian}}]]) \p{{Variation_Selector}}
      | (?<={_UNSPACED}) \u200b                                               # word breaks
      | (?<={_RIGHT_TO_LEFT}) \p{{Bidi_Control}}+ | \p{{Bidi_Control}}{{1,4}} (?={_RIGHT_TO_LEFT})
    )
    | \p{{Default_Ignorable_Code_Point}}
    | [\u0305\u0332-\u0338]                                                   # lines over, under and through letters
    """
)
_BLANK_LETTERS = regex.compile(r"[\u2800\u3164\uffa0]")  # They are drawn as spaces, and used as such.
_SHOWN_BACKWARDS = regex.compile(r"\u202e([ -~]+)")

_ENCLOSED = r"[\u249c-\u24e9\U0001f110-\U0001f129\U0001f130-\U0001f149\U0001f150-\U0001f169\U0001f170-\U0001f189]"
_SMALL_CAPITALS = r"[\u0262\u026a\u0274\u0280\u028f\u0299\u029c\u029f\u1d00-\u1d22\ua730\ua731\ua7af]"
_STYLED = rf"[\p{{dt=font}}[\p{{dt=wide}}&&\p{{Latin}}]{_ENCLOSED}{_SMALL_CAPITALS}]"
_RAISED = r"[[\p{dt=super}\p{dt=sub}]&&\p{Lm}]"
# Emoji such as the blood types, circled digits and a raised "st" are ordinary unless the caption is in a styled font.
_STYLED_FONT = regex.compile(rf"(?V1)[{_STYLED}--\p{{Emoji}}]|{_RAISED}{{3}}")
_STYLED_CHARACTER = regex.compile(rf"(?V1)([{_STYLED}{_RAISED}[\p{{dt=circle}}&&\p{{No}}]])\ufe0f?")
_LETTER_IN_NAME = regex.compile(r"LATIN (?:CAPITAL LETTER|SMALL LETTER|LETTER SMALL CAPITAL) ([A-Z])$")

# These are the scripts whose letters can stand in a Latin word, and the phonetic alphabet's "a" and "g".
_FOREIGN = r"[[\p{L}&&[\p{Cyrillic}\p{Greek}\p{Armenian}\p{Cherokee}\p{Coptic}\p{Lisu}]]\u0251\u0261]"
_LATIN = r"[\p{Latin}--[\u0251\u0261]]"
_FOREIGN_LETTER, _LATIN_LETTER = regex.compile(f"(?V1){_FOREIGN}"), regex.compile(f"(?V1){_LATIN}")
_FOREIGN_BEFORE_LATIN = regex.compile(f"(?V1){_FOREIGN}{_LATIN}")
_WORD = regex.compile(rf"(?V1)[{_LATIN}{_FOREIGN}\p{{M}}]+")
# Each group is a Latin letter and those that pass for it, after Unicode's confusables (UTS #39). The table decides
# tokens, so it is kept here, where no upgrade of a library can change it. Mu and pi are left out, as parts of units.
_CONFUSABLES = """
    AΑΛАЛӅᎪꓮ BΒБВЬѢҌᏏᏰᏴⲂꓐ CϹϿСҪᏟⲤꓚ DᎠᏧꓓ EΕЄЕӘԐᎬᏋⲈꓰ FϜꓝ GԌᏀᏳꓖ HͰΗНҢӇӉᎨᎰᎻᏂᏲⲎꓧ IΙІӀᎥⲒ JͿЈᎫꓙ KΚКҚҞᏦⲔꓗ LᏞⳐꓡ MΜϺМӍᎷⲘꓟ
    NΝⲚꓠ OΘΟϴϽОѲӨՕᎾᏫⲐⲞꓳ PΡϷРᏢⲢⳎꓑ RᎡᏒꓣ SΣЅՏᏕᏚꓢ TΤТҬᎢᎿⲦꓔ UՍᏌꓴ VѴᏙꓦ WԜᎳᏔꓪ XΧХҲⲬꓫ YΥϒУҮҰᎩᎽⲨꓬ ZΖᏃⲌꓜ aɑαаᴧⲗꓥꓯꭺ
    bβϐвьѣҍᏼⲃꮟ cͽςϲсҫⲥꮯ dδԁժծⳝꓒꭰ eεϵеєҽҿәԑⲉꓱꭼꮛ fք gɡԍցᏻꮐ hнћңҥһӈӊհⲏꚕꮀꮋ iͺίιϊіїւίιⲓꙇꭵ jϳјյꭻ kκϰкқҟҡⲕꮶ lӏⳑꓲꮮ mмӎⲙꮇ
    nηпղոռⲛ oͻθοσόϑϭоѳѻөօόⲑⲟꓛꭴꮎꮻ pρϱϸрҏᴩⲣⳏꮲ qԛգզ rгғᴦⲅꭱꮁꮢ sϩѕꙅꮪ tτтҭⲧꭲ uυџԱսꮜ vνѵꮩ wωшщѡѽԝաⲽꮃ xχхҳ yγуүұⲩ zӡⲍⳅⳍꮓ
"""  # noqa: RUF001
_LOOKALIKES = {ord(letter): group[0] for group in _CONFUSABLES.split() for letter in group[1:]}


def undisguise(caption: str) -> str:
    """Return the plain caption that a reader sees. A caption with no disguise is returned as it is."""
    plain = _SHOWN_BACKWARDS.sub(lambda match: match[1][::-1], _BLANK_LETTERS.sub(" ", caption))
    if _STYLED_FONT.search(plain):
        plain = _STYLED_CHARACTER.sub(lambda match: _unstyled(match[1]), plain)
    plain = _fold_lookalikes(_INVISIBLE.sub(lambda match: match["meaningful"] or "", plain))
    return caption if plain == caption else unicodedata.normalize("NFC", plain)


def _unstyled(character: str) -> str:
    """Small capitals and letters on a dark ground have no compatibility form, but their names tell the letter."""
    plain = unicodedata.normalize("NFKC", character)
    named = None if len(plain) == 1 and plain.isascii() else _LETTER_IN_NAME.search(unicodedata.name(character, ""))
    return named[1] if named else plain


def _fold_lookalikes(caption: str) -> str:
    """Replace letters of other scripts by the Latin ones that they imitate, in words that are meant as Latin.

    A word that mixes scripts is the evidence. Words made wholly of lookalikes are then folded too, unless the caption
    also has real foreign words. If those outweigh its Latin, only a mostly Latin word is folded, and not for its
    ending, because a Russian ending on a Latin name is ordinary.
    """
    if not _FOREIGN_LETTER.search(caption) or not (latin_letters := len(_LATIN_LETTER.findall(caption))):
        return caption
    words = [word for word in _WORD.findall(caption) if _FOREIGN_LETTER.search(word)]
    mixed = [word for word in words if _LATIN_LETTER.search(word) and _as_latin(word)]
    if not mixed:
        return caption
    really_foreign = [word for word in words if not _LATIN_LETTER.search(word) and _as_latin(word) is None]
    if sum(map(len, really_foreign)) >= latin_letters:
        mixed = [word for word in mixed if _is_mostly_latin(word)]
    folded = {word: _as_latin(word) for word in (mixed if really_foreign else words)}
    return _WORD.sub(lambda match: folded.get(match[0]) or match[0], caption)


def _is_mostly_latin(word: str) -> bool:
    return bool(_FOREIGN_BEFORE_LATIN.search(word)) and 2 * len(_LATIN_LETTER.findall(word)) >= len(word)


def _as_latin(word: str) -> str | None:
    """Return the word in Latin letters, or None if one of its foreign letters has no lookalike."""
    folded = word.translate(_LOOKALIKES)
    return None if _FOREIGN_LETTER.search(folded) else folded
