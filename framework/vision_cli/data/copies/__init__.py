"""Finding edited copies of an image, with no network and in about linear time.

`embedding` describes each thumbnail, `neighbours` finds the few most like it, `alignment` lays each such pair over
one another and measures what differs, and `sets` decides which are copies.
"""
