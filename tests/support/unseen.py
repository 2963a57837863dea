"""What a rank's own record says of the communication that it lacks."""

from commlens.unseen import ways_in


def unseen_ways():
    from commlens.capture import live

    return ways_in(live._read().header.unseen)
