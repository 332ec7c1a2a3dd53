from qspec_llm.cli import main

main()
