"""What can go wrong in learning. None of it may stop serving. Each message is one line that names the cause."""


class LearningError(Exception):
    pass


class Unavailable(LearningError):
    """A database, a broker or a store cannot be used just now."""


class Conflict(LearningError):
    """The change is not allowed in the present state."""


class NotFound(LearningError):
    pass


class BadCheckpoint(LearningError):
    """Its files are missing, damaged, or made for another model."""


class BadRecord(LearningError):
    pass
