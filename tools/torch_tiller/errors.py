"""What the tool reports as one message, without a traceback. Each names a cause and a fix."""


class TillerError(Exception):
    pass


class TorchNotFound(TillerError):
    pass


class UnsupportedBase(TillerError):
    pass


class AlteredBase(TillerError):
    pass


class CacheNotWritable(TillerError):
    pass


class DamagedPatch(TillerError):
    pass


class PatchDoesNotApply(TillerError):
    pass
