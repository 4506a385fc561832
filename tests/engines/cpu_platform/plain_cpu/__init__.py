def register():
    return "plain_cpu.platform.PlainCpuPlatform"
