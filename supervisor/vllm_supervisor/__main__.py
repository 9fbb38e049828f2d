from vllm_supervisor.cli import main

main()
