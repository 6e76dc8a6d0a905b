"""Translate what file formats 1 to 3 stored into the current format.

Those formats have one dictionary, "notes", and a flag, "offset". Format 4 has two typed records in
their place, "roles" and "notes". `storage.py` uses this module to upgrade a file, and `context.py`
uses it to upgrade a pickled `Context`.
"""

from jaxreg.model.archive import Contents, Header

_FIRST_FORMAT_WITH_ROLES = 4


def upgraded(contents: Contents) -> Contents:
    """Return a file's contents as the current format would hold them."""
    if contents.header["version"] >= _FIRST_FORMAT_WITH_ROLES:
        return contents

    header = dict(contents.header)
    header |= roles_and_notes(
        old_notes=header["notes"],
        had_offset=header.pop("offset"),
        has_means="mean" in contents.arrays,
    )
    return Contents(header=header, arrays=contents.arrays)


def roles_and_notes(old_notes: Header, had_offset: bool, has_means: bool) -> Header:
    """Return the JSON of a `Roles` under "roles", and that of a `Notes` under "notes".

    `had_offset` is the old flag, which was set for an exposure as well as for an offset.
    `has_means` says whether the features' means were stored. They came with format 3, so a model
    without them was fitted before it.
    """
    exposure = old_notes.get("exposure") or False
    roles = {
        "target": old_notes.get("target"),
        "event": old_notes.get("event"),
        "event_value": old_notes.get("event_value"),
        "weights": old_notes.get("weighted_by") or False,
        "offset": old_notes.get("offset") or (had_offset and not exposure),
        "exposure": exposure,
        "strata": old_notes.get("strata") or False,
        "entry": old_notes.get("entry") or False,
        "stratum_names": old_notes.get("stratum_names"),
        "offset_replaces_exposure": bool(exposure) and not has_means,
    }
    notes = {
        "plan": old_notes.get("plan"),
        "chosen_penalty": old_notes.get("chosen"),
        "band_names": old_notes.get("groups"),
        "weights_are_ambiguous": "weights" in old_notes,
        "assumed": old_notes.get("assumed", []),
        "spelling": old_notes.get("spelling"),
    }
    return {"roles": roles, "notes": notes}
