"""Finds English swear words, slurs and crude words. A model alone takes dialect for them."""

import re
import unicodedata

_IN_ANY_WORD = "fuck fuk shit(?!ake) bitch asshole arsehole cocksuck goddam nigg(?:er|a) faggot"
_WHOLE_WORDS = """
    (?:bad|dumb|fat|jack|smart|kick)?ass arse bastard bellend blowjob bollock bugger
    cock(?:head)? crap(?:p?ed|py)? cum cunt damn(?:it)? dammit dick(?:head|wad)? douche(?:bag)? feck
    hell jizz piss prick pussy pussies slut(?:ty)? tit titties tosser twat wank whore
    af fck ffs fk gtfo lmfao mofo omfg stfu wtf
    chink coon dyke fag kike paki retard tranny wetback
"""
_CRUDE_WORDS = """
    cretin degenerate dumb freak idiot idiotic imbecile jerk loser moron moronic scum scumbag stupid
    suck spic anal balls boner boob dildo horny porn
"""
_ENDINGS = "(?:s|es|e?d|ers?|in|ing|y)?"
_MASKED = r"(?<![\w*])[abcdfps][a-z]{0,2}(?:[*#@$%]{2,}|[*#@$!1](?:ck|t|nt|mn))"

_SWEARING = re.compile(
    rf"{'|'.join(_IN_ANY_WORD.split())}|{_MASKED}"
    rf"|\b(?:{'|'.join(_WHOLE_WORDS.split())}){_ENDINGS}\b"
    rf"|\b(?:{'|'.join(_CRUDE_WORDS.split())})s?\b"
)
_DRAWN_OUT = re.compile(r"([a-z])\1{2,}")


def has_swear_word(text: str) -> bool:
    """Also one that is masked or drawn out. Whether it is meant as one is for the model to say."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return any(_SWEARING.search(_DRAWN_OUT.sub(kept, text)) for kept in (r"\1", r"\1\1"))
