"""All that is known of the formats of earlier releases.

A migration spells out what its release did, and never refers to a default: those change.
"""
