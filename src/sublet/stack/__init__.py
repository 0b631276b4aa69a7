"""The provisioning engine: a pure core, what a step type is, and a small runner for asyncio."""
