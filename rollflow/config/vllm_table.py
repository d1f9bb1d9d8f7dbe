from rollflow.config.table import Table


class VllmConfig(Table):
    """Where vLLM runs, when it samples."""
